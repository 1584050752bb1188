"""Writes a GGUF file's tokenizer, template and defaults as the small files of a Hugging Face model.

Reading a large vocabulary takes seconds, so the folder is kept beside the hub's cache.
"""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from wholeturn.core.errors import SetupError
from wholeturn.model.pre_tokenizers import keeps_whole_words, patterns

_VERSION = 1  # of what is written here
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # GGUF's types of token
_TYPE_PART = 4  # of a tensor's entry, after its name and its shape
_SPACE = "▁"
# A file often names only one of its end tokens. llama.cpp knows the others by their spelling.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<turn|>", "<eos>"),
)
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def gguf_folder(file: Path, with_tokenizer: bool = True) -> Path:
    """Without the tokenizer, which the operator may give instead, any file that has metadata will do."""
    from huggingface_hub import cached_assets_path

    try:
        stat = file.stat()
        identity = repr((_VERSION, with_tokenizer, str(file.resolve()), stat.st_size, stat.st_mtime_ns))
        folder = cached_assets_path("wholeturn", "gguf") / hashlib.sha256(identity.encode()).hexdigest()[:32]
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (written := Path(scratch, "model")).mkdir()
                _write(_read(file), written, with_tokenizer)
                with contextlib.suppress(OSError):  # another process has just done the same
                    written.rename(folder)
    except OSError as error:
        raise SetupError(f"cannot unpack {file}: {error}") from error
    except KeyError as error:
        raise SetupError(f"{file} has no {error.args[0]}: give a model with --tokenizer") from None
    return folder


def _read(file: Path) -> dict[str, Any]:
    from gguf import GGML_QUANT_SIZES, GGUFReader, ReaderField

    class MetadataReader(GGUFReader):
        """Passes over tensors of types that are newer than the gguf package. Only llama.cpp needs those."""

        def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
            known = [field for field in fields if int(field.parts[_TYPE_PART][0]) in GGML_QUANT_SIZES]
            super()._build_tensors(start_offs, known)

    try:
        return {name: field.contents() for name, field in MetadataReader(file).fields.items()}
    except (ValueError, IndexError, KeyError) as error:
        raise SetupError(f"{file} is not a whole GGUF file ({error}): download it again") from error


def _write(metadata: dict[str, Any], folder: Path, with_tokenizer: bool) -> None:
    ggml = {name.removeprefix("tokenizer.ggml."): value for name, value in metadata.items()}
    tokens: list[str] = metadata["tokenizer.ggml.tokens"] if with_tokenizer else ggml.get("tokens", [])
    if with_tokenizer:
        _tokenizer(ggml).save(str(folder / "tokenizer.json"))

    ids = {name: ggml.get(f"{name}_token_id", -1) for name in ("bos", "eos", "eot", "eom")}
    ids = {name: token for name, token in ids.items() if 0 <= token < len(tokens)}
    templates = [
        {"name": name.removeprefix("tokenizer.chat_template").lstrip(".") or "default", "template": value}
        for name, value in metadata.items()
        if name.startswith("tokenizer.chat_template") and isinstance(value, str)
    ]
    ends = [token for name, token in ids.items() if name != "bos"]
    kinds = enumerate(zip(tokens, ggml.get("token_type", ()), strict=False))
    ends += [token for token, (spelling, kind) in kinds if spelling in _ENDS and kind != _NORMAL]
    sampling = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    files = {
        "tokenizer_config.json": {
            f"{name}_token": tokens[ids[name]] for name in ("bos", "eos") if name in ids
        }
        | {"chat_template": templates or None},
        "config.json": {"vocab_size": len(tokens)},
        "generation_config.json": {"eos_token_id": ends}
        | {name: round(value, 6) for name, value in sampling.items() if value is not None},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def _tokenizer(ggml: dict[str, Any]) -> Tokenizer:
    tokens = list(ggml["tokens"])
    types = ggml.get("token_type") or [_NORMAL] * len(tokens)
    while types[len(tokens) - 1] == _UNUSED:  # padding
        tokens.pop()
    ids = {token: number for number, token in enumerate(tokens)}
    merges = [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in ggml.get("merges", ())]
    match ggml["model"]:
        case "gpt2":
            tokenizer = _byte_level(ids, merges, ggml.get("pre", "default"))
        case "llama":
            tokenizer = _pieces(
                ids, _merges_by_score(ids, ggml["scores"]), ggml.get("add_space_prefix", True)
            )
        case "gemma4":
            tokenizer = _pieces(ids, merges, ggml.get("add_space_prefix", False))
        case other:
            raise SetupError(
                f"GGUF tokenizers of the kind {other!r} cannot be read: give one with --tokenizer"
            )
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED)
        ]
    )
    usually_begins = ggml["model"] != "gpt2" or ggml.get("pre") in ("llama-bpe", "llama3", "tekken")
    if ggml.get("add_bos_token", usually_begins) and (first := ggml.get("bos_token_id")) is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[tokens[first], "$A"], special_tokens=[(tokens[first], first)]
        )
    return tokenizer


def _byte_level(ids: dict[str, int], merges: list[tuple[str, str]], name: str) -> Tokenizer:
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=keeps_whole_words(name)))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns(name)]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pieces(ids: dict[str, int], merges: list[tuple[str, str]], leading_space: bool) -> Tokenizer:
    """SentencePiece's kind."""
    tokenizer = Tokenizer(BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if leading_space else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    return [
        (token[:at], token[at:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for at in range(1, len(token))
        if token[:at] in ids and token[at:] in ids
    ]
