"""What is decided about a request before its first token: its compiled constraint, prompt and budget."""
