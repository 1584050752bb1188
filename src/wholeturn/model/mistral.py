"""Mistral's Tekken and SentencePiece files, and its prompts, through mistral-common."""

import re
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from wholeturn.core.errors import SetupError
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.model.token_cache import TokenCache

_FILE_NAME = re.compile(r"tekken.*\.json|.*\.model\.v\d+(m1)?")
_NO_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


def find_mistral_file(folder: Path) -> Path | None:
    found = [file for file in folder.iterdir() if _FILE_NAME.fullmatch(file.name)]
    return max(found, key=lambda file: (file.suffix == ".json", file.name), default=None)


class _PlaceholderEncoder:
    """Writes one token for an image, as a template does. The library's own would open any URL."""

    def __init__(self, special_ids: Any) -> None:
        self.special_ids = special_ids

    def __call__(self, _: object) -> Any:
        return SimpleNamespace(tokens=[self.special_ids.img], image=np.empty(0))


class _Library:
    """mistral-common's tokenizer, loaded again from its file in each process that needs it."""

    def __init__(self, file: Path, token_bytes: list[bytes]) -> None:
        self.file = file
        self.token_bytes = token_bytes  # empty until the file has been read for the first time

    @cached_property
    def loaded(self) -> Any:
        from mistral_common.tokens.tokenizers import mistral

        try:
            loaded: Any = mistral.MistralTokenizer.from_file(self.file)
        except Exception as error:  # it raises many types for a damaged file
            raise SetupError(f"cannot load {self.file}: {error}") from error
        # It tokenises each message by itself, and offers no other way to hand it tokens that are known.
        pieces = loaded.instruct_tokenizer.tokenizer
        self.token_bytes = self.token_bytes or [
            _piece_bytes(pieces, token) for token in range(pieces.n_words)
        ]
        cache = TokenCache(self.token_bytes)
        plain = partial(pieces.encode, bos=False, eos=False)

        def encode(text: str, bos: bool, eos: bool) -> list[int]:
            return [pieces.bos_id] * bos + cache.encode(text, plain) + [pieces.eos_id] * eos

        pieces.encode = encode
        if encoder := loaded.instruct_tokenizer.image_encoder:
            loaded.instruct_tokenizer.image_encoder = _PlaceholderEncoder(encoder.special_ids)
        return loaded

    @property
    def pieces(self) -> Any:
        return self.loaded.instruct_tokenizer.tokenizer

    def __call__(self, text: str) -> list[int]:
        return list(self.pieces.encode(text, bos=False, eos=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Library, (self.file, self.token_bytes)


class MistralTokenizer:
    """Mistral's own tokenizer file, which also writes prompts."""

    def __init__(self, file: Path, width: int) -> None:
        self._library = _Library(file, [])
        pieces = self._library.pieces
        self.version = int(pieces.version.value.removeprefix("v"))
        self.end_id: int = pieces.eos_id
        special = frozenset(pieces.special_ids | {pieces.unk_id})
        control = {pieces.id_to_piece(token): token for token in special}
        token_bytes = self._library.token_bytes
        self.vocabulary = Vocabulary(token_bytes, control, special, max(width, pieces.n_words), self._library)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Encode a raw prompt. Mistral's tokenizers never read a control token from text."""
        return list(self._library.pieces.encode(text, bos=add_special_tokens, eos=False))

    def encode_chat(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], effort: str | None, resume: bool
    ) -> list[int]:
        """Without the library's request validator, which refuses tool names and schemas that we serve."""
        from mistral_common.protocol.instruct.normalize import get_normalizer
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        settings: dict[str, Any] = {}
        if self.version >= 15 and effort:  # earlier versions refuse the setting, and v15 has two levels
            settings["reasoning_effort"] = "none" if effort == "none" else "high"
        request = ChatCompletionRequest.from_openai(
            [self._message(message) for message in messages],
            tools or None,
            continue_final_message=resume,
            **settings,
        )
        pieces = self._library.pieces
        normalizer = get_normalizer(pieces.version, pieces.model_settings_builder)
        normal = normalizer.from_chat_completion_request(request)
        return list(self._library.loaded.instruct_tokenizer.encode_instruct(normal).tokens)

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in message.items() if key in ("role", "content", "tool_calls")}
        if isinstance(message["content"], list):
            kept["content"] = [_NO_IMAGE if part["type"] == "image" else part for part in message["content"]]
        if message["role"] == "tool":
            kept["tool_call_id"] = message["tool_call_id"]
        if message.get("tool_calls") and not message["content"].strip():
            kept["content"] = None
        if message.get("reasoning") and "[THINK]" in self.vocabulary.control:
            text = [{"type": "text", "text": kept["content"]}] if kept["content"] else []
            kept["content"] = [{"type": "thinking", "thinking": message["reasoning"]}, *text]
        return kept


def _piece_bytes(pieces: Any, token: int) -> bytes:
    if token in pieces.special_ids or token == pieces.unk_id:
        return str(pieces.id_to_piece(token)).encode()
    if hasattr(pieces, "id_to_byte_piece"):
        return bytes(pieces.id_to_byte_piece(token))
    piece: str = pieces.id_to_piece(token)
    if byte := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()
