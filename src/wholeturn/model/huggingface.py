"""A tokenizer in Hugging Face's layout."""

import hashlib
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance
import msgspec
import tokenizers

from wholeturn.core.errors import SetupError
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.model.files import read_json
from wholeturn.model.pre_tokenizers import KIMI_SPLIT

# Families leave the `special` flag off markers such as </think>, so the shape counts too.
_MARKER_SHAPE = re.compile(r"<.+>|\[/?[A-Z_]+\]")


class _PlainEncoder:
    """Encodes with control tokens switched off: a setting that `tokenizers` does not pickle."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        plain = tokenizers.Tokenizer(self.backend.model)  # shared, where a copy would take tens of megabytes
        plain.normalizer, plain.pre_tokenizer = self.backend.normalizer, self.backend.pre_tokenizer
        plain.add_tokens([token for _, token in sorted(self.backend.get_added_tokens_decoder().items())])
        plain.encode_special_tokens = True
        return plain

    def __call__(self, text: str) -> list[int]:
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PlainEncoder, (self.backend,)


class HuggingFaceTokenizer:
    """A model's tokenizer.json, with its named tokens and its chat template."""

    def __init__(self, folder: Path, width: int, trust_remote_code: bool = False) -> None:
        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self.template = read_template(folder)
        # Templates refer to these as bos_token, eos_token and so on.
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._backend = _load_backend(folder, config, trust_remote_code)
        self.vocabulary = _read_vocabulary(self._backend, width)
        self.added = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        self.end_id = self._backend.token_to_id(self.named_tokens.get("eos_token", ""))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Encode a prompt, in which the spelling of a control token is that token."""
        # This call leaves out the offsets, which take a third of the time.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def read_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    files = (read_json(folder / name) for name in ("tokenizer_config.json", "chat_template.json"))
    return next(filter(None, map(template_in, files)), None)


def template_in(config: dict[str, Any]) -> str | None:
    template: str | list[dict[str, str]] | None = config.get("chat_template")
    if not isinstance(template, list):
        return template
    named = {entry["name"]: entry["template"] for entry in template}
    if "tool_use" in named and "default" in named:
        return f"{{% if tools %}}{named['tool_use']}{{% else %}}{named['default']}{{% endif %}}"
    return str(named.get("default") or template[0]["template"])


def _load_backend(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> tokenizers.Tokenizer:
    try:
        if (file := folder / "tokenizer.json").is_file():
            backend = tokenizers.Tokenizer.from_file(str(file))
        elif (file := folder / "tiktoken.model").is_file():
            backend = _from_ranks(file)
        elif config or any(folder.glob("vocab*")) or any(folder.glob("*.model")):
            backend = _convert(folder, trust_remote_code)
        else:
            raise FileNotFoundError("it has no tokenizer.json or other tokenizer file; see --tokenizer")
    except Exception as error:  # `tokenizers` raises the base class
        raise SetupError(f"cannot load a tokenizer from {folder}: {error}") from error
    backend.no_padding()
    backend.no_truncation()
    _add_declared_tokens(backend, config.get("added_tokens_decoder", {}))
    return backend


def _add_declared_tokens(backend: tokenizers.Tokenizer, declared: dict[str, dict[str, Any]]) -> None:
    """Ids are given out in order, so the gaps between declared ones must be filled."""
    ids = range(backend.get_vocab_size(), max(map(int, declared), default=0) + 1)
    entries = (declared.get(str(id), {"content": f"<|reserved_token_{id}|>", "special": True}) for id in ids)
    backend.add_tokens([tokenizers.AddedToken(**entry) for entry in entries])


def _from_ranks(file: Path) -> tokenizers.Tokenizer:
    """Kimi ships tiktoken ranks, and its split pattern only inside code that we would rather not run."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter: Any = TikTokenConverter
    backend: tokenizers.Tokenizer = converter(str(file.resolve()), pattern=KIMI_SPLIT).converted()
    return backend


def _convert(folder: Path, trust_remote_code: bool) -> tokenizers.Tokenizer:
    """Have transformers read the older layouts. Importing it costs seconds, so only they pay."""
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError("it has no tokenizer.json, and transformers cannot make one; see --tokenizer")
    return tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())


def _token_bytes(backend: tokenizers.Tokenizer) -> list[bytes]:
    """llguidance knows how each kind of tokenizer spells bytes (Ġ, ▁, <0xNN>).

    Asking it takes half a second or more, so its answer is kept beside the hub's cache for the next start.
    """
    from huggingface_hub import cached_assets_path

    source, file = backend.to_str(), None
    name = hashlib.sha256(f"{llguidance.__version__} {source}".encode()).hexdigest()[:32]
    with suppress(OSError, msgspec.DecodeError):
        file = cached_assets_path("wholeturn", "vocabularies") / f"{name}.v1.msgpack"
        return msgspec.msgpack.decode(file.read_bytes(), type=list[bytes])
    decoder = llguidance.LLTokenizer(source, eos_token=0, slices=[])
    token_bytes = [decoder.decode_bytes([token]) for token in range(decoder.vocab_size)]
    if file:
        with suppress(OSError):
            file.write_bytes(msgspec.msgpack.encode(token_bytes))  # one that is cut short does not decode
    return token_bytes


def _read_vocabulary(backend: tokenizers.Tokenizer, width: int) -> Vocabulary:
    token_bytes = _token_bytes(backend)
    added = backend.get_added_tokens_decoder()
    special = frozenset(token for token, entry in added.items() if entry.special)
    control = {
        entry.content: token
        for token, entry in added.items()
        if entry.special or _MARKER_SHAPE.fullmatch(entry.content)
    }
    for spelling, token in control.items():
        token_bytes[token] = spelling.encode()
    backend.add_special_tokens([added[token] for token in control.values() if token not in special])
    size = width or len(token_bytes)
    control = {spelling: token for spelling, token in control.items() if token < size}
    return Vocabulary(token_bytes[:size], control, special, size, _PlainEncoder(backend))
