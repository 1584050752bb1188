"""What one kind of server must supply. Supervision, and checking where it has no masks, are shared."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from wholeturn.core.job import ImageFile, Job, MaskRules, Step
from wholeturn.core.limits import Limits
from wholeturn.core.request import Sampling
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.engines import BAN, EngineInfo
from wholeturn.engines.http.connection import Connection, Mismatch
from wholeturn.model.tokenizer import Tokenizer

DECISIVE_BIAS = 1000.0  # it leaves other tokens no chance, and these their odds among themselves
_TOKENS_PER_CHECK = 1 << 15


@dataclass(frozen=True, slots=True)
class HandshakeContext:
    """What a client needs for its handshake with a server."""

    http: Connection
    tokenizer: Tokenizer
    limits: Limits
    max_num_seqs: int | None
    private: bool = False  # we started the server, and nobody else can reach it


class Client(Protocol):
    """One kind of server's interface, in terms of jobs and steps."""

    name: str  # as the log says it
    info: EngineInfo
    masks: bool  # it obeys all the rules of a job whose `masks` is "now"
    max_listed: int  # tokens that one request may list as allowed, or as biased and excluded
    max_alternatives: int  # logprobs beside each token

    def complete(self, job: Job) -> AsyncGenerator[Step, None]:
        """Stream one request's tokens, which may end early. Raises `ServerError`, or a typed error.

        Without masks it ignores all rules but `allowed_ids` and as many of `excluded` as it can list.
        """

    async def expand(self, image: ImageFile) -> tuple[int, ...]:
        """As `Engine.expand`. Raises `ServerError`, or a typed error."""

    async def check_working(self, timeout_s: float) -> None:
        """Return if the model is taking steps. Raises `ServerError` or `TimeoutError` otherwise."""

    async def metrics(self) -> str: ...


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def rules_as_biases(job: Job, max_listed: int) -> dict[int, float]:
    """For a server that takes no list of allowed tokens. Our rules outrank the caller's bans."""
    given = job.sampling.logit_bias
    biases = {token: -DECISIVE_BIAS if bias <= BAN else bias for token, bias in given.items()}
    biases |= dict.fromkeys(job.rules.excluded[:max_listed], -2 * DECISIVE_BIAS)
    return biases | {
        token: biases.get(token, 0.0) + 4 * DECISIVE_BIAS for token in job.rules.allowed_ids or ()
    }


def earlier_penalties(job: Job) -> list[tuple[int, float]]:
    """A server takes a resumed turn's tokens for prompt, which these penalties leave out. Largest first."""
    presence, frequency = job.sampling.presence_penalty or 0.0, job.sampling.frequency_penalty or 0.0
    counts = Counter(job.generated).most_common() if presence or frequency else []
    return [(token, presence + frequency * count) for token, count in counts]


async def check_token_ids(client: Client, vocabulary: Vocabulary) -> None:
    """Have the server write one token."""
    job = Job("handshake", tuple(vocabulary.encode("a")), (), 1, MaskRules(()), Sampling(0.0))
    if not [step async for step in client.complete(job)]:
        raise Mismatch(f"it does not send token ids: update {client.name}")


async def check_vocabulary(tokenizer: Tokenizer, decode: Callable[[Sequence[int]], Awaitable[str]]) -> None:
    """Have the server spell every token that is whole text. Decoders differ in spaces, which are ignored."""
    ours = tokenizer.vocabulary

    async def agrees(tokens: Sequence[int]) -> bool:
        return (await decode(tokens)).replace(" ", "") == ours.spell(tokens).decode().replace(" ", "")

    whole = [
        t for t, spelling in enumerate(ours.token_bytes) if _is_text(spelling) and t not in ours.control_ids
    ]
    for start in range(0, len(whole), _TOKENS_PER_CHECK):
        tokens = whole[start : start + _TOKENS_PER_CHECK]
        if not await agrees(tokens):
            while half := len(tokens) // 2:
                tokens = tokens[half:] if await agrees(tokens[:half]) else tokens[:half]
            raise _differs(ours, tokens[0], await decode(tokens))

    # A server may spell a control token as nothing, so these are told apart by a separator.
    controls = sorted(token for spelling, token in ours.control.items() if "\n" not in spelling)
    separator = ours.encode("\n")
    lines = (await decode([each for token in controls for each in (token, *separator)])).split("\n")
    for token, theirs in zip(controls, lines, strict=False):
        if theirs.replace(" ", "") not in ("", ours.token_bytes[token].decode().replace(" ", "")):
            raise _differs(ours, token, theirs)
    # An id past its vocabulary is nothing too, as when it has the base model of our fine-tune. Other
    # special tokens may be missing: GGUF files of text models leave out those for images.
    spelled = [token for token, theirs in zip(controls, lines, strict=False) if theirs.strip()]
    for token in controls if spelled else ():
        needed = token == tokenizer.end_id or token not in ours.special
        if needed and token > max(*whole[-1:], *spelled[-1:], 0) and ours.token_bytes[token].strip():
            raise _differs(ours, token, "")


def _differs(ours: Vocabulary, token: int, theirs: str) -> Mismatch:
    return Mismatch(
        f"its vocabulary is not the front end's: token {token} is {theirs[:80]!r} there and "
        f"{ours.token_bytes[token].decode()!r} here. Give both the same model, --revision and --tokenizer"
    )


def _is_text(spelling: bytes) -> bool:
    return bool(spelling) and "\ufffd" not in spelling.decode(errors="replace")
