"""Follows the value that a model is writing, at a cost that does not grow with its length."""
