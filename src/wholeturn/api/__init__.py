"""The HTTP layer. It decodes requests and encodes events, one module a wire format, and sees no token."""

from wholeturn.api.app import HttpOptions, create_app

__all__ = ["HttpOptions", "create_app"]
