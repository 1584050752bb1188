"""A model's small files, from a folder or the hub."""

import json
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from wholeturn.core.errors import SetupError
from wholeturn.core.source import ModelSource
from wholeturn.model.gguf import gguf_file, gguf_folder, is_gguf

_IN_OBJECT_STORAGE = re.compile(r"(s3|gs|az)://", re.IGNORECASE)
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.py"]


def model_folder(source: ModelSource) -> Path:
    """For a model in object storage, which only the engine can read, the tokenizer's folder stands in."""
    if source.tokenizer and is_gguf(source.model):
        return gguf_folder(
            gguf_file(source.model, source.revision, source.download_dir), with_tokenizer=False
        )
    if not _IN_OBJECT_STORAGE.match(source.model):
        return _fetch(source.model, source.revision, source.download_dir)
    if source.tokenizer is None or _IN_OBJECT_STORAGE.match(source.tokenizer):
        raise SetupError(
            f"wholeturn cannot read the tokenizer in {source.tokenizer or source.model}: give --tokenizer "
            "a hub name, or a folder with the model's tokenizer and configuration files"
        )
    return _fetch(source.tokenizer, source.tokenizer_revision, source.download_dir)


def tokenizer_folder(source: ModelSource, model: Path) -> Path:
    if source.tokenizer is None and source.tokenizer_revision is None:
        return model
    return _fetch(source.tokenizer or source.model, source.tokenizer_revision, source.download_dir)


def has_mistral_weights(source: ModelSource, folder: Path) -> bool:
    """Whether the tokenizer stands beside weights in Mistral's own layout, as in Mistral's repositories."""
    name = source.tokenizer or source.model
    files = [file.name for file in folder.iterdir()]
    if not Path(name).expanduser().is_dir():  # only the small files were fetched
        from huggingface_hub import list_repo_files

        try:
            files = list_repo_files(name, revision=source.tokenizer_revision or source.revision)
        except Exception:  # offline; that layout has a configuration file of its own too
            return "params.json" in files
    return any(fnmatch(file, "consolidated*.safetensors") for file in files)


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{path} is not a JSON object: {error}") from error


def read_config(folder: Path) -> dict[str, Any]:
    """The text model's configuration, in transformers' layout or Mistral's."""
    config = read_json(folder / "config.json") or read_json(folder / "params.json")
    return config | (config.get("text_config") or {})


def _fetch(name: str, revision: str | None, cache: str | None) -> Path:
    if is_gguf(name):
        return gguf_folder(gguf_file(name, revision, cache))
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, allow_patterns=_SMALL_FILES, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # the hub client raises types from several libraries
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"{name!r} is not a folder, and the hub did not serve it: {reason}") from error
