"""Every bound that an operator can set. Each field is a flag and a row in the manual."""

from dataclasses import dataclass, field
from typing import TypeVar

MIB = 1 << 20
_Number = TypeVar("_Number", int, float)


def _limit(default: _Number, meaning: str) -> _Number:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, slots=True)
class Limits:
    max_body_bytes: int = _limit(32 * MIB, "size of a request body")
    max_schema_bytes: int = _limit(4 * MIB, "size of one schema or grammar")
    max_schema_depth: int = _limit(128, "nesting of a schema, and length of a chain of references")
    max_tools: int = _limit(2048, "tools in a request")
    max_choices: int = _limit(64, "choices in a request: n, times the number of prompts")
    max_stop_strings: int = _limit(64, "stop strings in a request")
    max_stop_chars: int = _limit(4096, "characters in one stop string")
    max_bad_words: int = _limit(1024, "entries of bad_words in a request")
    max_image_bytes: int = _limit(20 * MIB, "size of one image's file")
    max_image_pixels: int = _limit(64_000_000, "pixels in one image")
    max_queue: int = _limit(1024, "choices that wait for the engine")

    queue_timeout_s: float = _limit(300.0, "wait for a place in the engine")
    stall_timeout_s: float = _limit(330.0, "silence from the engine; vLLM allows one step 300 s")
    request_timeout_s: float = _limit(1800.0, "a whole request; `on_limit` then decides how it ends")
    image_fetch_timeout_s: float = _limit(10.0, "fetching one image, with its redirects")
    drain_timeout_s: float = _limit(30.0, "time that open requests get after SIGTERM")
    restart_timeout_s: float = _limit(
        600.0, "a restart of the engine, or four times its first start if longer"
    )
    idle_connection_s: float = _limit(75.0, "an idle client's connection; keep it above a load balancer's")
    keep_alive_s: float = _limit(5.0, "silence in a stream before a comment is sent")

    prepare_workers: int = _limit(2, "processes at work on each kind and size of preparation")
    prepare_timeout_s: float = _limit(8.0, "CPU time to prepare one request, or each 128 of its tools")
    prepare_memory_bytes: int = _limit(2048 * MIB, "memory that preparing one request may take")
    step_timeout_s: float = _limit(5.0, "CPU time for one mask, validation or search for an ending")

    max_faults: int = _limit(3, "resumes after an illegal token or an engine fault, per choice")
    max_rewinds: int = _limit(32, "new tries at values that failed validation, per choice")
    max_repairs: int = _limit(128, "illegal tokens replaced on an engine without masks, per choice")
    max_crashes: int = _limit(3, "engine crashes in a row with a request in flight, before it is refused")
    crash_life_s: float = _limit(600.0, "time for which a crash counts against a request")

    plan_cache_bytes: int = _limit(128 * MIB, "prepared constraints kept, by their estimated memory")
    tool_cache_bytes: int = _limit(256 * MIB, "prepared tools kept, by their estimated memory")
    image_cache_bytes: int = _limit(256 * MIB, "prepared images kept, and the most that one request may hold")
    refusal_cache_entries: int = _limit(1024, "failed constraints remembered")
    refusal_life_s: float = _limit(3600.0, "time for which a failed constraint is remembered")
    grammar_cache_entries: int = _limit(128, "compiled grammars kept in the engine")
