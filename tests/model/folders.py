"""A model's small files with a vocabulary of single bytes, which loads in milliseconds."""

import json

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.models import marker_tokens
from wholeturn.formats.catalog import families


def byte_folder(folder, family, template):
    """End tokens are flagged special, and markers are not."""
    format = families()[family]
    bytes_only = {char: token for token, char in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(bytes_only, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    ends = format.end or ("<|im_end|>",)
    backend.add_special_tokens(["<|endoftext|>", *ends])
    markers = marker_tokens(format) if family != "generic" else []
    markers += ["｜DSML｜"] * ("DSML" in template)
    backend.add_tokens([tokenizers.AddedToken(marker, normalized=False) for marker in markers])
    backend.save(str(folder / "tokenizer.json"))
    named = {"eos_token": ends[-1], "bos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder
