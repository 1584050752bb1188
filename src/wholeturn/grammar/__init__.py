"""One grammar for the whole turn, and the guide that says which tokens it allows."""
