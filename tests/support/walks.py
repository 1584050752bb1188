"""Random turns: tokens drawn from the masks, with a liking for those that end things."""

import random

import numpy as np

from tests.support.models import compiler_for
from wholeturn.grammar.guide import allowed_tokens

_closers = {}


def _closing_tokens(model):
    if model not in _closers:
        words = model.vocabulary
        _closers[model] = np.zeros(words.size, dtype=bool)
        for token, spelling in enumerate(words.token_bytes):
            short_punctuation = len(spelling) <= 2 and any(byte in spelling for byte in b"\"'}]),")
            _closers[model][token] = token in words.control_ids or short_punctuation
    return _closers[model]


def random_source(model, seed):
    """A token source for `drive`. Markers that are only text get written out now and then."""
    chance, closing = random.Random(seed), _closing_tokens(model)
    spelled = [
        model.vocabulary.encode(before + m) for m in model.layout.markers.spelled for before in ("", "\n")
    ]

    def source(job):
        guide, phrase = compiler_for(model).guide(job.rules, job.generated), []
        for _ in range(job.max_new_tokens):
            allowed = allowed_tokens(guide.mask())
            if not phrase and spelled and len(allowed) > 1000 and chance.random() < 0.5:
                phrase = list(chance.choice(spelled))
            if not (phrase and phrase[0] in allowed):
                closers = allowed[closing[allowed]]
                pool = closers if len(closers) and chance.random() < 0.4 else allowed
                phrase = [int(pool[chance.randrange(len(pool))])]
            token = phrase.pop(0)
            assert guide.advance(token)
            yield token
            if guide.ended:
                return

    return source
