"""The settings of the HTTP app. They are apart from it, so that reading flags imports no web framework."""

from dataclasses import dataclass

from wholeturn.core.fields import described
from wholeturn.core.limits import MIB


@dataclass(frozen=True, slots=True)
class StoreOptions:
    """Where responses are stored, and for how long. Each field is a flag."""

    store: str = described("temporary", "where responses are kept: temporary, off, or an SQLite file")
    store_bytes: int = described(1024 * MIB, "size of all stored responses")
    store_age_s: float = described(7 * 86400.0, "time for which a response is kept")


@dataclass(frozen=True, slots=True)
class HttpOptions:
    """Who may call the app, and what it serves besides the API."""

    api_keys: tuple[str, ...] = ()  # none: no key is needed
    allowed_origins: tuple[str, ...] = ()  # for browsers; "*" allows any
    root_path: str = ""  # the prefix under which a proxy serves us
    store: StoreOptions = StoreOptions()
    page: bool = True
    allowed_hosts: tuple[str, ...] = ()  # more names for a keyless server on loopback; "*" allows any
    return_tokens_as_token_ids: bool = False  # the default of the request field
