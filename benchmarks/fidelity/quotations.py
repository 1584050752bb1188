"""Do quotations keep invented values out, and do sources and confidence find the wrong ones?

    python -m benchmarks.fidelity.quotations URL CASES --results quotations.json

URL is a running server. CASES has a JSON object a line: `id`, a chat `request` whose schema is an object of
optional strings, and the `right` value of each key, or null where the text gives none.
"""

import argparse
import copy
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx


def ask(http, case, way):
    body = copy.deepcopy(case["request"]) | {"temperature": 0, "max_tokens": 200}
    if way == "quoted":
        for slot in body["response_format"]["json_schema"]["schema"]["properties"].values():
            slot["x-quote"] = True
    else:
        body |= {"confidence": True, "sources": True}
    response = http.post("/v1/chat/completions", json=body)
    return response.json() if response.is_error else response.json()["choices"][0]


def slots(case, choice):
    """Each key with what became of it. An answer that was cut or declined has none."""
    if choice.get("finish_reason") != "stop":
        return {}
    value, found = json.loads(choice["message"]["content"]), {}
    for key in case["right"] | value:
        got, wanted = value.get(key), case["right"].get(key)
        if wanted is None:
            found[key] = "left out" if got is None else "invented"
        else:
            found[key] = (
                "missed" if got is None else "right" if str(got).casefold() == wanted.casefold() else "wrong"
            )
    return found


def print_curve(cases, choices):
    """The share of the bad values that a person finds, who checks the most doubtful ones first."""
    values = []
    for case in cases:
        choice = choices[case["id"]]
        sure = {field["pointer"]: field["probability"] for field in choice.get("confidence", ())}
        stands = {each["pointer"] for each in choice.get("sources", ()) if each["message"] is not None}
        for key, outcome in slots(case, choice).items():
            if outcome in ("right", "wrong", "invented"):
                values.append((f"/{key}" in stands, sure.get(f"/{key}", 0), outcome != "right"))
    bad = sum(each[2] for each in values)
    print(f"\n{len(values)} values, {bad} bad; {sum(not each[0] for each in values)} have no source")
    print("| Checked | At best | By confidence | By source, then confidence |\n| --- | --- | --- | --- |")
    orders = [sorted(values, key=key) for key in (lambda v: -v[2], lambda v: v[1], lambda v: v[:2])]
    for percent in (20, 40, 60, 80, 90):
        found = (sum(each[2] for each in order[: len(values) * percent // 100]) for order in orders)
        print(f"| {percent}% | {' | '.join(f'{count / bad:.0%}' for count in found)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("cases", type=Path)
    parser.add_argument("--count", type=int)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--results", type=Path, required=True, help="kept as it goes, and resumed from")
    args = parser.parse_args()
    cases = [json.loads(line) for line in args.cases.read_text(encoding="utf-8").splitlines()][: args.count]
    results = json.loads(args.results.read_text()) if args.results.exists() else {"plain": {}, "quoted": {}}
    with httpx.Client(base_url=args.url, timeout=900) as http, ThreadPoolExecutor(args.clients) as pool:
        left = [(case, way) for case in cases for way in results if case["id"] not in results[way]]
        for (case, way), choice in zip(left, pool.map(lambda each: ask(http, *each), left), strict=True):
            results[way][case["id"]] = choice
            args.results.write_text(json.dumps(results))
    for way, choices in results.items():
        counts = Counter(outcome for case in cases for outcome in slots(case, choices[case["id"]]).values())
        endings = Counter(choices[case["id"]].get("finish_reason", "declined") for case in cases)
        print(way, dict(sorted(counts.items())), dict(endings))
    print_curve(cases, results["plain"])


if __name__ == "__main__":
    main()
