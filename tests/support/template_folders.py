"""A model's small files for any chat template, whose vocabulary is bytes and the template's own tags."""

import json
import re

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel

# What real vocabularies hold as single tokens. XML's inner tags, and tags with attributes, are plain text.
_TOKEN = re.compile(r"""\]<\]minimax\[>\[|\[e~\[|<\|"\|>|<[^<>\s"'{}()%=+~,]{2,40}>|\[/?[A-Z_]{4,}\]""")
_TEXT = re.compile("parameter|function>|invoke|DSML|</?(param|item)>")


def template_folder(folder, template, tags_are_tokens=True, ends=()):
    bytes_only = {char: token for token, char in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(bytes_only, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *ends])
    tags = [tag for tag in dict.fromkeys(_TOKEN.findall(template)) if not _TEXT.search(tag)]
    tags = [
        tag for tag in tags if tags_are_tokens or not re.search("think|tool|arg|call", tag, re.IGNORECASE)
    ]
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False, special=tag[0] != "<") for tag in tags])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    config = {"eos_token_id": [backend.token_to_id(end) for end in ends]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder
