"""A GGUF model is a file, a folder with one, OWNER/REPO:QUANT, OWNER/REPO/FILE.gguf or OWNER/REPO-GGUF."""

import glob
import re
from pathlib import Path

from wholeturn.core.errors import SetupError

_USUAL_QUANT = "Q4_K_M"
# Files that stand beside a model, by llama.cpp's words for them: a projector for images, models that draft
# tokens, and the statistics from which it was quantised.
_SIDECARS = ("mmproj", "mtp-", "eagle3-", "dflash-", "dspark-", "imatrix")
_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<quant>[\w.-]+)|/(?P<file>.+\.gguf))?", re.IGNORECASE
)
# A large model is split, and the first part names the rest.
_PART = re.compile(r"-(\d{5})-of-\d{5}(?=\.gguf$)")


def is_gguf(name: str) -> bool:
    path = Path(name).expanduser()
    if path.is_dir():
        return not (path / "config.json").exists() and any(path.glob("*.gguf"))
    hub = _HUB_NAME.fullmatch(name)
    return (
        path.is_file()
        or name.lower().endswith(".gguf")
        or bool(hub and (hub["quant"] or "gguf" in name.lower()))
    )


def gguf_file(name: str, revision: str | None = None, cache: str | None = None) -> Path:
    """May download it."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return _only_model(name, sorted(path.glob("*.gguf")))
    hub = _HUB_NAME.fullmatch(name)
    if hub is None or hub["repo"].lower().endswith(".gguf") or Path(name.partition("/")[0]).is_dir():
        raise SetupError(f"there is no file {name}")
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        patterns = _patterns(hub["file"], hub["quant"] or _USUAL_QUANT)
        ignored = (
            [] if hub["file"] else ["*mmproj*", *(f"{at}{word}*" for word in _SIDECARS for at in ("", "*/"))]
        )
        folder = snapshot_download(
            hub["repo"], revision=revision, cache_dir=cache, allow_patterns=patterns, ignore_patterns=ignored
        )
        if files := _matching(folder, patterns):
            return _only_model(name, files)
        offered = _models([Path(file) for file in list_repo_files(hub["repo"], revision=revision)])
    except SetupError:
        raise
    except Exception as error:  # the hub client raises types from several libraries
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"{name!r} is not a file, and the hub did not serve it: {reason}") from error
    if len(offered) == 1 and not (hub["file"] or hub["quant"]):
        return gguf_file(f"{name}/{offered[0].as_posix()}", revision, cache)
    raise SetupError(
        f"{hub['repo']} has no {hub['file'] or hub['quant'] or _USUAL_QUANT}. "
        f"Its GGUF files are: {', '.join(map(str, offered)) or 'none'}"
    )


def _patterns(file: str | None, quant: str) -> list[str]:
    if file:
        return [_PART.sub("-*-of-*", glob.escape(file))]
    any_case = "".join(f"[{char.lower()}{char.upper()}]" for char in quant)
    return [f"*[-._]{any_case}{part}.gguf" for part in ("", "-*-of-*")]


def _matching(folder: str, patterns: list[str]) -> list[Path]:
    return sorted({file for pattern in patterns for file in Path(folder).rglob(pattern)})


def _models(files: list[Path]) -> list[Path]:
    """Without sidecars, and without the later parts of a split model.

    A model's own name may hold a sidecar's word, as in `m-imatrix-Q4_K_M.gguf`, if it is the only one.
    """
    firsts = [
        file
        for file in files
        if file.suffix == ".gguf" and "mmproj" not in file.name
        if not (part := _PART.search(file.name)) or int(part[1]) == 1
    ]
    plain = [file for file in firsts if not any(word in file.name for word in _SIDECARS)]
    return plain or [file for file in firsts if not file.name.startswith(_SIDECARS)] or firsts


def _only_model(name: str, files: list[Path]) -> Path:
    if len(models := _models(files)) != 1:
        raise SetupError(f"{name} has several GGUF files: name one of {', '.join(f.name for f in files)}")
    return models[0]
