"""The model's probability for each value, from its scores before any mask.

A token often holds more than the value: `",` also says that another member follows, and ` "` has a space.
So each token counts together with the model's other candidates that would have given the same value.
"""

import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from wholeturn.constraints import JsonChecker
from wholeturn.core.insight import FieldConfidence, OtherValue
from wholeturn.core.job import TokenScore
from wholeturn.core.json_text import quote
from wholeturn.schema.complete.partial import Member, identity
from wholeturn.turn.insight.answers import Spelled
from wholeturn.turn.transcript import Transcript

_MAX_LISTED = 256


@dataclass(frozen=True, slots=True)
class _Step:
    """One token of a value. Texts start where the value does, and may run past its end."""

    chosen: bytes
    probability: float
    others: list[tuple[bytes, float]]


def confidences(
    value: Spelled, transcript: Transcript, respelt: Mapping[str, str]
) -> Iterator[FieldConfidence]:
    """Of the scalars and empty containers that the model wrote. `respelt` has its own spelling of some."""
    spellings = transcript.plan.model.vocabulary.token_bytes
    for place, member in value.members:
        if isinstance(member.value, dict | list) and member.value:
            continue
        tokens = value.tokens_of(member.start, member.end)
        pieces = [spellings[token] for token in transcript.tokens[tokens.start : tokens.stop]]
        written = value.text[member.start : min(member.end, value.lengths[-1])]
        bare = member.value if isinstance(member.value, str) else None  # some encodings have no quotes
        if value.place + place in respelt:
            written = quote(bare := respelt[value.place + place])
        raw, start = written.encode(), b"".join(pieces).find(written.encode())
        if bare is not None and (start < 0 or not isinstance(value.checker, JsonChecker)):
            raw, start = bare.encode(), b"".join(pieces).rfind(bare.encode())
        if not raw or start < 0:
            continue
        steps = list(
            _steps(pieces, transcript.scores[tokens.start : tokens.stop], start, len(raw), spellings)
        )
        listed = value.checker.listed_values(place) if isinstance(value.checker, JsonChecker) else []
        if steps and 1 < len(listed) <= _MAX_LISTED and identity(member.value) in map(identity, listed):
            yield _among(value.place + place, steps, member, raw, listed)
        elif steps:
            yield FieldConfidence(value.place + place, math.prod(_agreeing(step, raw) for step in steps))


def with_containers(leaves: dict[str, FieldConfidence]) -> tuple[FieldConfidence, ...]:
    """A container is as likely as all that it holds."""
    found: dict[str, FieldConfidence] = {}
    for place, leaf in leaves.items():
        for outer in (place[:at] for at, char in enumerate(place) if char == "/"):
            so_far = found[outer].probability if outer in found else 1.0
            found[outer] = FieldConfidence(outer, so_far * leaf.probability)
        found[place] = leaf
    return tuple(found.values())


def _steps(
    pieces: list[bytes], scores: list[TokenScore | None], start: int, length: int, spellings: Sequence[bytes]
) -> Iterator[_Step]:
    text, starts = b"".join(pieces), [0, *accumulate(map(len, pieces))]
    stops_itself = text[start : start + 1] in b'"[{'
    for index in range(bisect_right(starts, start) - 1, len(pieces)):
        if starts[index] > start + length - stops_itself or (score := scores[index]) is None:
            continue
        before, lead = text[start : starts[index]], text[starts[index] : start].strip()
        if lead and len(text[start : starts[index + 1]]) <= stops_itself:
            continue  # such as `":"`, which is a matter of spacing
        others = []
        for token, logprob in score.alternatives:
            if token < len(spellings) and (other := spellings[token]) != pieces[index]:
                if before:
                    others.append((before + other, math.exp(logprob)))
                elif other.lstrip().startswith(lead):
                    others.append((other.lstrip().removeprefix(lead).lstrip(), math.exp(logprob)))
        yield _Step(text[start : starts[index + 1]], math.exp(score.logprob), others)


def _gives(text: bytes, raw: bytes) -> bool:
    """Whether the text is the whole value and no more of it."""
    following = text[len(raw) : len(raw) + 1]
    return text.startswith(raw) and (raw[:1] in b'"[{' or not (following.isalnum() or following == b"."))


def _agreeing(step: _Step, raw: bytes) -> float:
    def agrees(text: bytes) -> bool:
        if len(step.chosen) >= len(raw):
            return _gives(text, raw)
        return text == step.chosen or (step.chosen == b'"' and text.startswith(b'"'))

    return min(step.probability + sum(p for text, p in step.others if agrees(text)), 1.0)


def _among(place: str, steps: list[_Step], member: Member, raw: bytes, listed: list[Any]) -> FieldConfidence:
    """Each candidate token hands its probability to the listed values that it could begin."""
    bare = isinstance(member.value, str) and not raw.startswith(b'"')
    spelled = [
        (v if bare and isinstance(v, str) else json.dumps(v, ensure_ascii=False)).encode() for v in listed
    ]
    own = [identity(value) for value in listed].index(identity(member.value))
    spelled[own] = raw
    shares, path = [0.0] * len(listed), 1.0

    def begun(text: bytes) -> list[int]:
        return [n for n, whole in enumerate(spelled) if whole.startswith(text) or _gives(text, whole)]

    for step in steps:
        for text, probability in step.others:
            for n in (values := begun(text) if text.strip(b'"') else []):
                shares[n] += path * probability / len(values)
        path *= step.probability + sum(p for text, p in step.others if text == step.chosen == b'"')
        if begun(step.chosen) == [own]:  # the rest of it is no choice
            break
    others = (OtherValue(listed[n], share) for n, share in enumerate(shares) if n != own)
    ranked = tuple(sorted(others, key=lambda other: -other.probability))
    return FieldConfidence(place, min(shares[own] + path, 1.0), ranked)
