"""python -m benchmarks.schemas FOLDER

FOLDER holds maskbench.jsonl.gz and test-suite.jsonl.gz: one JSON object a line, with `id`, `schema`, and
`tests` of `{valid, data}`. The suite's rows also name their `draft`.
"""

import argparse
import gzip
import json
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from benchmarks.schemas.worker import Worker

PEERS = ("wholeturn", "llguidance", "xgrammar")


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schemas", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*PEERS, "budgets"], default=[*PEERS, "budgets"])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth MaskBench schema")
    parser.add_argument("--xgrammar-python", default=sys.executable, help="a Python that has xgrammar")
    parser.add_argument("--timeout", type=float, default=10, help="CPU seconds for one engine on one schema")
    parser.add_argument("--results", type=Path, help="keep each result here, and resume from what it holds")
    return parser.parse_args()


def _rows(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _measure(name, rows, args):
    """Each row with its result."""
    known = {}
    if args.results and args.results.exists():
        saved = map(json.loads, args.results.read_text().splitlines())
        known = {each["id"]: each for each in saved if each["measure"] == name}
    if name == "budgets":
        worker = Worker("budgets.budgets", sys.executable, 12 * args.timeout)
    else:
        worker = Worker(
            f"peers.{name}", args.xgrammar_python if name == "xgrammar" else sys.executable, args.timeout
        )
    with closing(worker):
        for row in tqdm(
            [row for row in rows if row["id"] not in known], desc=name, unit="schema", leave=False
        ):
            known[row["id"]] = {"measure": name, "id": row["id"], **worker.measure(row)}
            if args.results:
                with args.results.open("a") as file:
                    print(json.dumps(known[row["id"]]), file=file)
    return [(row, known[row["id"]]) for row in rows]


def _is_right(row, result):
    labels = [test["valid"] for test in row["tests"]]
    if result["accepted"] is None:  # a refusal is right only in the suite, where nothing may be valid
        return "draft" in row and not any(labels) and "lost" not in result
    return result["accepted"] == labels


def _share(part, whole):
    return f"{part:,} of {whole:,} ({part / max(whole, 1):.1%})"


def _column(real, suite):
    verdicts = [
        (test["valid"], accepted)
        for row, result in real
        for test, accepted in zip(
            row["tests"], result["accepted"] or [False] * len(row["tests"]), strict=True
        )
    ]
    invalid = [accepted for valid, accepted in verdicts if not valid]
    return {
        "MaskBench schemas fully right": _share(sum(_is_right(*pair) for pair in real), len(real)),
        "Schemas refused": f"{sum(r['accepted'] is None and 'lost' not in r for _, r in real):,}",
        "Timed out or crashed": f"{sum('lost' in result for _, result in real):,}",
        "Invalid instances accepted": f"{sum(invalid):,} of {len(invalid):,}",
        "Test-suite groups fully right": f"{sum(_is_right(*pair) for pair in suite)} of {len(suite)}",
    }


def main():
    args = _arguments()
    real = _rows(args.folder / "maskbench.jsonl.gz")[:: args.every]
    suite = _rows(args.folder / "test-suite.jsonl.gz")
    suite = [row for row in suite if row["draft"] == "draft2020-12" and "/format#" not in row["id"]]
    results = {name: _measure(name, real + suite, args) for name in PEERS if name in args.only}
    played = _measure("budgets", real, args) if "budgets" in args.only else []

    columns = {name: _column(pairs[: len(real)], pairs[len(real) :]) for name, pairs in results.items()}
    if columns:
        print(f"| Measure | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
        for measure in next(iter(columns.values())):
            print(f"| {measure} | {' | '.join(column[measure] for column in columns.values())} |")
    if ours := results.get("wholeturn", [])[: len(real)]:
        solvable = [result for row, result in ours if any(test["valid"] for test in row["tests"])]
        print(f"\nFirst suffix found: {_share(sum(r.get('suffix', False) for r in solvable), len(solvable))}")
        print(
            f"Enforced by the grammar alone: {_share(sum(r.get('exact', False) for _, r in ours), len(ours))}"
        )
    if played:
        counts = sum((Counter(result.get("counts", {"lost": 1})) for _, result in played), Counter())
        print(f"Valid and within budget: {_share(counts['valid'], counts['runs'])}")
        print(f"Declined as a conflict: {_share(counts['declined'], counts['runs'])}")
        print(f"Replayed unchanged at their exact length: {_share(counts['unchanged'], counts['replays'])}")
        print(
            f"Not played: {counts['no_suffix']} with no first suffix, {counts['lost']} timed out or crashed"
        )


if __name__ == "__main__":
    main()
