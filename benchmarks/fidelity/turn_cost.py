"""The CPU time that `Turn` spends on a token, beside free text in the same run. The best of seven.

python -m benchmarks.fidelity.turn_cost
"""

import json
import time

from benchmarks.speed.workloads import RECORD_SCHEMA, extraction
from tests.support.models import smollm2
from tests.support.turns import plan_for, replay

RECORDS = [extraction(seed)[1] for seed in range(30)]
PROSE = " ".join(extraction(seed)[0][1]["content"] for seed in range(40))
LIST = {"type": "array", "items": RECORD_SCHEMA}
STORY = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
WORK = {
    "free text": (None, PROSE),
    "one long string": (STORY, json.dumps({"story": PROSE})),
    "30 records": (LIST, json.dumps(RECORDS)),
    "30 records, indented": (LIST, json.dumps(RECORDS, indent=2)),
    "one record": (RECORD_SCHEMA, json.dumps(RECORDS[0])),
}


def main():
    model = smollm2()
    for name, (schema, text) in WORK.items():
        plan, tokens = plan_for(model, schema), [*model.vocabulary.encode(text), model.end_ids[0]]
        costs_s = {}
        for group in (1, 8) * 7:
            started_s = time.thread_time()
            outcome = replay(plan, tokens, group)
            costs_s[group] = min(time.thread_time() - started_s, costs_s.get(group, 1e9))
            assert outcome.text == text
        one, eight = (1e6 * costs_s[group] / len(tokens) for group in (1, 8))
        print(f"{name:22} {one:5.1f} µs a token in steps of 1, {eight:5.1f} in steps of 8")


if __name__ == "__main__":
    main()
