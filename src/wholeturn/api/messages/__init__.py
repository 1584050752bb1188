"""Anthropic's `/v1/messages`."""

from wholeturn.api.messages.request import MessagesBody, exchange

__all__ = ["MessagesBody", "exchange"]
