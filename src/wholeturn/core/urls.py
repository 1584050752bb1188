"""The address of an OpenAI-compatible server, from the many ways in which people write one."""

import re
from urllib.parse import urlsplit


def api_base(address: str) -> str:
    """The URL that ends before `/chat/completions`, from a host, a root or that route itself.

    >>> api_base("localhost:8000")
    'http://localhost:8000/v1'
    """
    parts = urlsplit(address if "://" in address else f"http://{address}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("should be http://HOST:PORT or https://HOST:PORT")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=path if re.search(r"/v\d", path) else f"{path}/v1", fragment="").geturl()
