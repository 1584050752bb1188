"""Anthropic's `/v1/messages`."""

from wholeturn.api.messages.request import MessagesBody, decode

__all__ = ["MessagesBody", "decode"]
