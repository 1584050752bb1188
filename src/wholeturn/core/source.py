"""Where a model comes from, and the operator's overrides of what it ships."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class ModelSource:
    """A model's name or path, with the flags that say how to load it."""

    model: str  # a hub name or a folder
    revision: str | None = None
    download_dir: str | None = None
    trust_remote_code: bool = False
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    tokenizer_mode: str = "auto"  # auto, hf, mistral, or the name of an encoder
    chat_template: str | None = None  # a file, or the template itself
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    generation_config: str = "auto"  # auto, vllm (neutral defaults) or a folder
    generation_overrides: Mapping[str, Any] = field(default_factory=dict)
    format: str | None = None  # a family's name, a vLLM tool parser's name, or a file
    reasoning_parser: str | None = None
