"""Tokens in, events out. Nothing here does I/O, reads a clock or trusts an engine."""
