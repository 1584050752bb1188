"""Where images may come from, and how many. Each field is a flag, under vLLM's name."""

from dataclasses import dataclass
from typing import Any

from wholeturn.core.fields import described

_DEFAULT_MAX_IMAGES = 100


@dataclass(frozen=True, slots=True)
class MediaOptions:
    """The operator's rules for images in requests."""

    allowed_media_domains: tuple[str, ...] = described((), "hosts that images may be fetched from")
    allowed_local_media_path: str = described("", "a folder whose files may be opened as images")
    limit_mm_per_prompt: dict[str, Any] | None = described(
        None, f'images in a request, as JSON (default: {{"image": {_DEFAULT_MAX_IMAGES}}})'
    )
    language_model_only: bool = described(False, "serve a model that sees as one that reads only text")

    @property
    def max_images(self) -> int:
        limit = (self.limit_mm_per_prompt or {}).get("image", {})
        count: int = limit.get("count", _DEFAULT_MAX_IMAGES) if isinstance(limit, dict) else limit
        return 0 if self.language_model_only else count
