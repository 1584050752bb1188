"""Splits a turn into reasoning, text and calls."""
