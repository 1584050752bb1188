"""One schema through the real `Turn`, with SmolLM2's vocabulary and no weights."""

import json
import math
import random
from collections import Counter
from functools import cache, lru_cache

import jsonschema_rs
import numpy as np

from benchmarks.schemas.peers import spelled
from wholeturn.constraints.matching import allows, byte_matcher
from wholeturn.core.errors import GenerationFault, RequestError, ValueConflict
from wholeturn.core.events import Finished, TextDelta
from wholeturn.core.job import Step
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, Constraint, Message, Request
from wholeturn.core.source import ModelSource
from wholeturn.grammar.guide import Compiler, allowed_tokens
from wholeturn.model.loading import load_model
from wholeturn.planning.compiling import compile_constraint
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.turn.turn import Turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTORS = (1, 1.1, 3)


@cache
def _workbench():
    model = load_model(ModelSource(MODEL))
    spellings = model.vocabulary.token_bytes

    def holding(marks):
        return np.array([len(each) <= 3 and any(mark in each for mark in marks) for each in spellings])

    return model, Compiler(model.vocabulary, 16), holding(b'"]},'), holding(b'"]}'), holding(b"[{,\\")


@lru_cache(maxsize=512)
def _pools(mask):
    """For a mask as bytes: its tokens, those of them that end something, and the most hostile."""
    model, _, ending, closing, opening = _workbench()
    allowed = allowed_tokens(np.frombuffer(mask, np.int32))
    others = np.setdiff1d(allowed[~closing[allowed]], model.end_ids, assume_unique=True)
    hostile = next(pool for pool in (others[opening[others]], others, allowed) if len(pool))
    return allowed, allowed[ending[allowed]], hostile


def _random(mask, chance):
    """Any allowed token, but often one that ends something: strings would otherwise never end."""
    allowed, closers, _ = _pools(mask)
    return chance.choice(closers if len(closers) and chance.random() < 0.3 else allowed)


def _hostile(mask, chance):
    """Opens whatever it can, and closes only when it must."""
    return chance.choice(_pools(mask)[2])


def _sampled(choose, chance):
    def source(job):
        guide = _workbench()[1].guide(job.rules, job.generated)
        for _ in range(job.max_new_tokens):
            guide.advance(token := int(choose(guide.mask().tobytes(), chance)))
            yield token

    return source


def _play(compiled, schema, budget, source, on_conflict="error"):
    """The text that was delivered, and the terminal event. Raises RequestError if the budget is refused."""
    model, compiler, *_ = _workbench()
    prompt, policy = Prompt((100,), "undecided"), Policy(on_conflict=on_conflict)
    plan = Plan(_request(schema, budget), model, compiled, prompt, 1 << 20, "report", policy=policy)
    plan.check_budget()
    turn = Turn(plan, compiler, Limits(), 0, "benchmark")
    events = turn.begin()
    while not turn.done:
        try:
            for token in source(turn.next_job()):
                events += turn.feed(Step((token,)))
                if not turn.listening:
                    break
            else:
                raise GenerationFault("the source ran out of tokens")
        except GenerationFault as fault:
            events += turn.recover(fault)
    return "".join(event.text for event in events if isinstance(event, TextDelta)), events[-1]


def _request(schema, budget=None):
    return Request(
        "benchmark", Chat((Message("user", "Hi"),)), None, Constraint("json", schema), max_tokens=budget
    )


def _judge(schema, checker):
    """A validator of the benchmark's own. A schema that it cannot read is left to the server's."""
    try:
        validator = jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return checker.accepts
    if not checker.graph.standard:  # OpenAPI's `nullable`
        return checker.accepts
    return lambda text: validator.is_valid(json.loads(text))


def budgets(row):
    model, compiler, *_ = _workbench()
    schema, counts, faults = row["schema"], Counter(), []
    try:
        compiled = compile_constraint(ConstraintSpec.of(_request(schema)), model, compiler, Limits())
    except RequestError:
        return {"counts": counts, "faults": faults}
    if compiled.shortest is None:
        return {"counts": Counter(no_suffix=1), "faults": faults}
    checker = compiled.answer.content
    is_valid, chance = _judge(schema, checker), random.Random(row["id"])
    for choose in (_random, _hostile):
        for factor in FACTORS:
            budget = math.ceil(len(compiled.shortest.tokens) * factor)
            on_conflict = chance.choice(["error", "force"])
            text, end = _play(compiled, schema, budget, _sampled(choose, chance), on_conflict)
            good = isinstance(end, Finished) and end.completion_tokens <= budget and is_valid(text)
            # A sampler may write null twice where none is allowed, and is then rightly declined.
            declined = on_conflict == "error" and isinstance(getattr(end, "error", None), ValueConflict)
            counts.update(runs=1, valid=good, declined=declined)
            if not (good or declined):
                faults.append(f"{choose.__name__} at {budget} tokens: {end} {text[-200:]}")
    matcher = byte_matcher(checker.grammar)
    for text in (spelled(test) for test in row["tests"] if test["valid"]):
        if allows(matcher, text):
            fault = _replay(compiled, schema, text)
            counts.update(replays=1, unchanged=fault is None)
            faults += [fault] if fault else []
    return {"counts": counts, "faults": faults}


def _replay(compiled, schema, text):
    model = _workbench()[0]
    tokens = model.vocabulary.encode(text)
    try:
        delivered, end = _play(
            compiled, schema, len(tokens), lambda job: [*tokens, model.end_ids[0]][len(job.generated) :]
        )
    except RequestError as error:
        return f"replay refused: {error} {compiled.shortest.suffix.text[:200]} {text[:200]}"
    if delivered == text and isinstance(end, Finished) and end.closure is None:
        return None
    return f"replay changed: {end} {delivered[-200:]}"
