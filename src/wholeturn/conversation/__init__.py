"""Mends a conversation, so that a chat template neither refuses it nor misreads it."""
