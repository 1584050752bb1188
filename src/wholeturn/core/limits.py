"""Every bound that an operator can set. Each field is a flag and a row in the manual."""

from dataclasses import dataclass

from wholeturn.core.fields import described

MIB = 1 << 20


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds on sizes, times, retries and caches. A name ends in its unit."""

    max_body_bytes: int = described(32 * MIB, "size of a request body")
    max_schema_bytes: int = described(4 * MIB, "size of one schema or grammar")
    max_schema_depth: int = described(128, "nesting of a schema, and length of a chain of references")
    max_tools: int = described(2048, "tools in a request")
    max_choices: int = described(64, "choices in a request: n, times the number of prompts")
    max_stop_strings: int = described(64, "stop strings in a request")
    max_stop_chars: int = described(4096, "characters in one stop string")
    max_bad_words: int = described(1024, "entries of bad_words in a request")
    max_prompt_logprobs: int = described(
        1_000_000, "logprobs of a prompt, with alternatives, over all choices"
    )
    max_image_bytes: int = described(20 * MIB, "size of one image's file")
    max_image_pixels: int = described(64_000_000, "pixels in one image")
    max_queue: int = described(1024, "choices that wait for the engine")

    queue_timeout_s: float = described(300.0, "wait for a place in an engine, or for an engine to be back")
    stall_timeout_s: float = described(330.0, "silence from the engine; the embedded one gets 120")
    request_timeout_s: float = described(1800.0, "a whole request; `on_limit` then decides how it ends")
    image_fetch_timeout_s: float = described(10.0, "fetching one image, with its redirects")
    unready_s: float = described(5.0, "after SIGTERM, time in which /health is 503 and requests are served")
    drain_timeout_s: float = described(30.0, "time that open requests get after that")
    restart_timeout_s: float = described(
        600.0, "the wait for a first upstream, and a restart, or four times the first start if longer"
    )
    idle_connection_s: float = described(75.0, "an idle client's connection; keep it above a load balancer's")
    unread_timeout_s: float = described(60.0, "time in which a client must read some of its answer")
    keep_alive_s: float = described(5.0, "silence in a stream before a comment is sent")

    prepare_workers: int = described(2, "processes at work on each kind and size of preparation")
    prepare_timeout_s: float = described(8.0, "CPU time to prepare one request, or each 128 of its tools")
    prepare_memory_bytes: int = described(2048 * MIB, "memory that preparing one request may take")
    step_timeout_s: float = described(5.0, "CPU time for one mask, validation or search for an ending")

    max_faults: int = described(3, "resumes after an illegal token or an engine fault, per choice")
    max_rewinds: int = described(32, "new tries at values that failed validation, per choice")
    max_asks: int = described(8, "times that the model is told why a value does not fit, per choice")
    max_repairs: int = described(128, "illegal tokens replaced on an engine without masks, per choice")
    max_crashes: int = described(2, "engine deaths at one token of a request, before it is refused")
    max_moves: int = described(8, "engines that one choice may lose")
    crash_life_s: float = described(600.0, "time for which such a request is refused")

    plan_cache_bytes: int = described(128 * MIB, "prepared constraints kept, by their estimated memory")
    tool_cache_bytes: int = described(256 * MIB, "prepared tools kept, by their estimated memory")
    image_cache_bytes: int = described(
        256 * MIB, "prepared images kept, and the most that one request may hold"
    )
    refusal_cache_entries: int = described(1024, "failed constraints remembered")
    refusal_life_s: float = described(3600.0, "time for which a failed constraint is remembered")
    grammar_cache_entries: int = described(128, "compiled grammars kept in the engine")
