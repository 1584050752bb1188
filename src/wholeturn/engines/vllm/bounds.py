"""Limits that vLLM (0.35) checks only inside its worker or scheduler, where an error ends all requests.

Of its other such limits, those on `bad_words` and `stop_token_ids` are out of a caller's reach, since those
fields are never sent on. Its server checks the ranges of the sampling fields, and answers 400.
"""

from wholeturn.core.errors import RequestError
from wholeturn.core.request import Request
from wholeturn.engines import BAN

MAX_LISTED = 1024  # entries of `logit_bias`, and of `allowed_token_ids`
_MAX_INT32 = 2**31 - 1
# The worker keeps these as 32-bit floats, and divides by the penalty. Past these bounds nothing more changes.
_LEAST_FLOAT, _MOST_FLOAT = 1e-6, 1e6
# Its schedulers read these from `vllm_xargs`, and trust their shape.
_INTERNAL_XARGS = ("kv_transfer_params", "ec_transfer_params", "prefix_lm_len", "diffusion_")


def vet(request: Request) -> None:
    biases = request.sampling.logit_bias
    if len(biases) > MAX_LISTED and (count := sum(BAN < bias != 0 for bias in biases.values())) > MAX_LISTED:
        raise RequestError(
            f"logit_bias shifts {count} tokens, and vLLM takes at most {MAX_LISTED}. "
            f"Bans, with a bias of {BAN}, do not count",
            "logit_bias",
        )
    for name in request.engine_fields.get("vllm_xargs", ()):
        if name.startswith(_INTERNAL_XARGS):
            raise RequestError(f"vllm_xargs.{name[:80]} is not supported: remove it", "vllm_xargs")


def positive_float(value: float | None) -> float | None:
    return None if value is None else min(max(value, _LEAST_FLOAT), _MOST_FLOAT)


def top_k(value: int | None) -> int:
    return min(max(value or 0, 0), _MAX_INT32)


def seed(value: int | None) -> int | None:
    """A choice adds its index to the seed, which may then pass 64 bits, or reach -1: no seed."""
    wrapped = None if value is None else (value + 2**63) % 2**64 - 2**63
    return 2**63 - 1 if wrapped == -1 else wrapped
