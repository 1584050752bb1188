"""Plain values that every other package shares: requests, events, errors and limits."""
