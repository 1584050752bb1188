"""A format learned from a chat template: it renders sample turns, and their differences show the markup."""
