"""Do masks cost answers? Field accuracy on generated extraction tasks, asked in three ways.

python -m benchmarks.speed.accuracy
"""

import argparse
import asyncio
import json
import statistics
from pathlib import Path

from benchmarks.speed import clients, servers
from benchmarks.speed.workloads import RECORD_FIELDS, RECORD_FORMAT, extraction

WAYS = {
    "default": {"response_format": RECORD_FORMAT},
    "unconstrained": {},
}


def right_fields(text, truth):
    """Lenient, for the sake of unconstrained output: the first object counts, and "34" equals 34."""
    try:
        record, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except ValueError:
        return 0
    return sum(str(record.get(name)).strip().lower() == str(value).lower() for name, value in truth.items())


def report(results):
    """Each way's accuracy, and its difference from the default on the same tasks with a 95% interval."""
    for way, scores in results.items():
        shares = {seed: right / len(RECORD_FIELDS) for seed, right in scores.items()}
        whole = statistics.mean(share == 1 for share in shares.values())
        fields = statistics.mean(shares.values())
        line = f"{way:16} {len(shares)} tasks, fields {fields:.1%}, records {whole:.1%}"
        paired = results.get("default", {}).keys() & shares.keys()
        if way != "default" and len(paired) > 1:
            gaps = [shares[seed] - results["default"][seed] / len(RECORD_FIELDS) for seed in paired]
            margin = 1.96 * statistics.stdev(gaps) / len(gaps) ** 0.5
            line += f", against the default {100 * statistics.mean(gaps):+.1f} ± {100 * margin:.1f} points"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tasks", nargs=2, type=int, default=[0, 200], metavar=("FIRST", "END"))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--quantization")
    parser.add_argument("--results", type=Path, help="a file that gathers the scores of several runs")
    args = parser.parse_args()

    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    tasks = {str(seed): extraction(seed) for seed in range(*args.tasks)}
    flags = ["--quantization", args.quantization] if args.quantization else []
    with servers.wholeturn(args.model, *flags) as server:
        for way in args.ways:
            requests = [
                [{"messages": messages, "max_tokens": 160, **WAYS[way]}] for messages, _ in tasks.values()
            ]
            answers, _ = asyncio.run(clients.converse(server.url, requests, 16))
            scores = results.setdefault(f"{way}+{args.quantization}" if flags else way, {})
            for (seed, (_, truth)), answer in zip(tasks.items(), answers, strict=True):
                scores[seed] = right_fields(answer.text, truth)
    if args.results:
        args.results.write_text(json.dumps(results))
    report(results)


if __name__ == "__main__":
    main()
