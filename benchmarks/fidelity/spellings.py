"""Do valid instances of real schemas arrive as written? No weights: each is replayed through `Turn`.

    python -m benchmarks.fidelity.spellings FOLDER [--every N]

FOLDER holds maskbench.jsonl.gz. Each valid instance is written three times: with its optional keys moved,
in a spacing and an escaping drawn at random, and cut into tokens at random places.
"""

import argparse
import gzip
import json
import random
from collections import Counter
from pathlib import Path

from tests.support.models import compiler_for, smollm2
from tests.support.turns import replay
from wholeturn.core.errors import RequestError
from wholeturn.core.events import Finished
from wholeturn.core.limits import Limits
from wholeturn.core.policy import Policy
from wholeturn.core.request import Chat, Constraint, Message, Request
from wholeturn.planning.compiling import compile_constraint
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import Prompt
from wholeturn.planning.tool_admission import ConstraintSpec

SPACINGS = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}, {"indent": 4}]


def required_orders(schema):
    """For each object of the schema, its required keys in the order of `properties`."""
    if isinstance(schema, dict):
        required, listed = schema.get("required"), schema.get("properties")
        if isinstance(required, list) and isinstance(listed, dict):
            yield set(listed), [key for key in listed if key in required]
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from required_orders(part)


def shuffled(value, orders, rng):
    """Keys in any order, but for the required ones, which keep the schema's."""
    if isinstance(value, list):
        return [shuffled(item, orders, rng) for item in value]
    if not isinstance(value, dict):
        return value
    keys = rng.sample(list(value), len(value))
    fitting = [
        (len(listed & value.keys()), len(order), order)
        for listed, order in orders
        if value.keys() >= set(order)
    ]
    order = max(fitting, default=(0, 0, []))[2]
    in_turn = iter(order)
    return {
        key: shuffled(value[key], orders, rng)
        for key in [next(in_turn) if key in order else key for key in keys]
    }


def tokens_at_random(text, vocabulary, rng):
    cuts = sorted(rng.sample(range(len(text)), len(text) // 12))
    return [
        token
        for start, end in zip([0, *cuts], [*cuts, None], strict=True)
        for token in vocabulary.encode(text[start:end])
    ]


def outcome_of(plan, text, rng):
    tokens = tokens_at_random(text, plan.model.vocabulary, rng)
    outcome = replay(plan, [*tokens, plan.model.end_ids[0]], group=8)
    if not isinstance(outcome.end, Finished):
        return "refused by a mask"
    if outcome.end.closure or outcome.end.overruled:
        return "reported"
    return "as written" if outcome.text == text else "CHANGED IN SILENCE"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    parser.add_argument("--layout", default="natural", choices=["natural", "any_order"])
    args = parser.parse_args()
    model, counts = smollm2(), Counter()
    with gzip.open(args.folder / "maskbench.jsonl.gz") as lines:
        rows = [json.loads(line) for line in lines][:: args.every]
    for row in rows:
        valid = [test["data"] for test in row["tests"] if test["valid"]]
        request = Request("b", Chat((Message("user", "Hi"),)), constraint=Constraint("json", row["schema"]))
        try:
            compiled = compile_constraint(
                ConstraintSpec.of(request, args.layout), model, compiler_for(model), Limits()
            )
        except RequestError:
            counts["schema refused"] += 3 * len(valid)
            continue
        plan = Plan(
            request,
            model,
            compiled,
            Prompt((100,), "undecided"),
            1 << 20,
            "report",
            policy=Policy(args.layout),
        )
        rng = random.Random(row["id"])
        orders = list(required_orders(row["schema"])) if args.layout == "natural" else []
        for value in valid * 3:
            text = json.dumps(
                shuffled(value, orders, rng), ensure_ascii=rng.random() < 0.5, **rng.choice(SPACINGS)
            )
            text = text.replace("/", "\\/") if rng.random() < 0.2 else text
            counts[result := outcome_of(plan, text, rng)] += 1
            if result != "as written":
                print(row["id"], result, flush=True)
    for result, count in counts.most_common():
        print(f"{result}: {count:,} of {counts.total():,} ({count / counts.total():.2%})")


if __name__ == "__main__":
    main()
