"""A call as a model of each family might spell it: in any key order, spacing and escaping."""

import json

from wholeturn.formats.encodings import JsonEncoding, TaggedEncoding
from wholeturn.formats.layout import Layout

_SPACINGS = [(", ", ": ", None), (",", ":", None), (",", ": ", 2), (" , ", " : ", None)]


def shuffled(value, chance):
    if isinstance(value, dict):
        return {key: shuffled(value[key], chance) for key in chance.sample(list(value), len(value))}
    return [shuffled(item, chance) for item in value] if isinstance(value, list) else value


def as_json(value, chance):
    comma, colon, indent = chance.choice(_SPACINGS)
    text = json.dumps(value, separators=(comma, colon), indent=indent, ensure_ascii=chance.random() < 0.5)
    return text.replace("/", "\\/") if chance.random() < 0.2 else text


def as_literal(value, encoding, chance, top_level=False):
    comma = chance.choice([",", ", ", ",\n    "])
    if isinstance(value, list):
        return f"[{comma.join(as_literal(item, encoding, chance) for item in value)}]"
    if isinstance(value, dict):
        colon = encoding.colon(top_level).strip() + chance.choice(["", " "])
        bare = encoding.has_bare_keys(top_level)
        pairs = comma.join(
            (key if bare else as_literal(key, encoding, chance))
            + colon
            + as_literal(member, encoding, chance)
            for key, member in value.items()
        )
        pairs += "," if pairs and chance.random() < 0.2 else ""
        return pairs if top_level else f"{{{pairs}}}"
    if isinstance(value, str) and not encoding.python and (chance.random() < 0.7 or "<|" in value):
        return encoding.raw_quote.spell() + value + encoding.raw_quote.spell()
    return chance.choice([repr, ascii, json.dumps])(value)


def spell_call(format, name, arguments, chance):
    layout = Layout(format, {})
    encoding, arguments = layout.encoding, shuffled(arguments, chance)
    if isinstance(encoding, JsonEncoding):
        body = as_json(arguments, chance)
    elif isinstance(encoding, TaggedEncoding):
        body = "".join(_tagged(key, value, encoding, chance) for key, value in arguments.items())
    else:
        body = as_literal(arguments, encoding, chance, top_level=True)
    head = layout.calls_open.spell() + layout.head.spell(name=name)
    return head + body + layout.tail.spell() + layout.calls_close.spell()


def _tagged(key, value, encoding, chance):
    usual = encoding.write(json.dumps({key: value}))
    if isinstance(value, str):
        return usual
    opener, _, closer = usual.rpartition(json.dumps(value))
    return opener + as_json(value, chance) + closer


def split_anyhow(tokens, vocabulary, chance):
    """The same text, with some ordinary tokens in single bytes."""
    for token in tokens:
        parts = [vocabulary._byte_tokens.get(byte) for byte in vocabulary.token_bytes[token]]
        whole = token in vocabulary.control_ids or None in parts or chance.random() < 0.7
        yield from [token] if whole else parts
