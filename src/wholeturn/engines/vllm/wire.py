"""What the front end tells the hook, as one JSON string in a request's `vllm_xargs`."""

import hashlib
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from wholeturn.core.job import MaskRules
from wholeturn.core.vocabulary import Vocabulary

SCHEDULER_CLASS = "wholeturn.engines.vllm.hook.Scheduler"
# The key carries the version of these messages, so a hook of another version sees none, and the front end
# does without it. Raise it whenever a `MaskRequest` gains a field or changes its meaning.
KEY_PREFIX = "wholeturn"
KEY = f"{KEY_PREFIX}_v3"


@dataclass(frozen=True, slots=True)
class Setup:
    """The same for all of a front end's jobs. It goes with each, since vLLM may have many schedulers."""

    tokenizer_mode: Literal["hf", "mistral"]
    fingerprint: str
    grammar_cache_entries: int
    step_timeout_s: float


@dataclass(frozen=True, slots=True)
class MaskRequest:
    """What the hook needs in order to mask one job."""

    setup: Setup
    rules: MaskRules
    resumed_tokens: int  # how many of the prompt's last tokens belong to the turn


MASK_REQUEST = TypeAdapter(MaskRequest)


def fingerprint(vocabulary: Vocabulary) -> str:
    """Equal for two vocabularies exactly when masks made for one are right for the other."""
    content = repr((vocabulary.token_bytes, sorted(vocabulary.control_ids)))
    return hashlib.sha256(content.encode()).hexdigest()
