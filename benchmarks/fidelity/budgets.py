"""At a tight budget, how many required values does the model write, and how many are right?

    python -m benchmarks.fidelity.budgets

A scripted model means a record with one or two long strings and a few short values, in a drawn order. Each
record is asked for at every third budget from the shortest answer to the full one. A string that was cut
counts as right if it begins what was meant.
"""

import json
import random
from collections import Counter, defaultdict

from tests.support.meaning import meaning
from tests.support.models import smollm2
from tests.support.turns import drive, plan_for, tool

WORDS = [
    "the",
    "court",
    "heard",
    "from",
    "seven",
    "suffixes",
    "about",
    "a",
    "missing",
    "ledger",
    "and",
    "then",
    "rose",
]
RECORDS = 40
SPARE_TOKENS = 8  # for each required value


def record(rng):
    def story():
        return {"type": "string"}, " ".join(rng.choices(WORDS, k=rng.randint(30, 60)))

    short = {
        "verdict": ({"enum": ["guilty", "not guilty", "mistrial"]}, rng.choice(["not guilty", "mistrial"])),
        "score": ({"type": "integer"}, rng.randint(1, 999)),
        "appeal": ({"type": "boolean"}, True),
        "fine": ({"type": "number"}, rng.randint(100, 99999) / 100),
        "judge": ({"type": "string"}, rng.choice(["Ada Okafor", "Chen Walsh"])),
        "day": ({"type": "string", "format": "date"}, f"2024-0{rng.randint(1, 9)}-1{rng.randint(0, 9)}"),
    }
    fields = [(key, story()) for key in ("summary", "notes")[: rng.randint(1, 2)]]
    fields += rng.sample(sorted(short.items()), rng.randint(2, 4))
    rng.shuffle(fields)
    return tool("t", **{key: schema for key, (schema, _) in fields}).parameters, {
        key: value for key, (_, value) in fields
    }


def main():
    model, rng, counts = smollm2(), random.Random(0), defaultdict(Counter)
    for schema, meant in (record(rng) for _ in range(RECORDS)):
        least = plan_for(model, schema).needed_tokens
        for budget in range(least, len(model.vocabulary.encode(json.dumps(meant))), 3):
            outcome = drive(plan_for(model, schema, max_tokens=budget), meaning(model, meant))
            got, filled = json.loads(outcome.text), outcome.end.closure.filled
            ample = budget - least >= SPARE_TOKENS * len(meant)
            for key, value in meant.items():
                written = not {"", f"/{key}"} & set(filled)
                long = key in ("summary", "notes")
                right = written and (
                    bool(got[key]) and value.startswith(got[key]) if long else got[key] == value
                )
                for group in ("all budgets", f"{SPARE_TOKENS} spare tokens a value or more")[: 1 + ample]:
                    counts[group].update(values=1, written=written, right=right)
    for group, count in counts.items():
        written, right = (count[name] / count["values"] for name in ("written", "right"))
        print(f"{group}: {count['values']:,} values, {written:.1%} written by the model, {right:.1%} right")


if __name__ == "__main__":
    main()
