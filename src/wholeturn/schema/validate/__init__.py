"""Whether a value is valid and, if not, where it went wrong."""
