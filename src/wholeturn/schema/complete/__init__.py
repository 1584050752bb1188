"""Short ways to end a value that has been begun."""
