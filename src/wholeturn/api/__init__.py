"""The HTTP layer. It decodes requests and encodes events, one module a wire format, and sees no token."""

from wholeturn.api.app import create_app
from wholeturn.core.http import HttpOptions

__all__ = ["HttpOptions", "create_app"]
