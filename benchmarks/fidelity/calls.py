"""Do masks cost right calls? The same weights on the same tasks, with masks and with none.

    python -m benchmarks.fidelity.calls FOLDER --results calls.json

FOLDER holds bfcl.jsonl.gz and its scorer, run_calls.py. With no masks, the model continues the very prompt
that the server renders, and its calls are read from between Hermes-style <tool_call> tags.
"""

import argparse
import gzip
import json
import re
import runpy
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.speed import servers

GREEDY = {"temperature": 0, "max_tokens": 256}
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def masked(http, task):
    body = {"messages": task["messages"], "tools": task["tools"], "confidence": True}
    response = http.post("/v1/chat/completions", json=body | GREEDY)
    if response.is_error:
        return {"calls": [], "text": response.text}
    choice = response.json()["choices"][0]
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    told = {key: choice.get(key) for key in ("closure", "overruled", "confidence")}
    return {"calls": calls, "text": choice["message"]["content"], **told}


def unmasked(http, task):
    prompt = http.post("/tokenize", json={"messages": task["messages"], "tools": task["tools"]}).json()[
        "tokens"
    ]
    body = {"prompt": prompt, "skip_special_tokens": False}
    text = http.post("/v1/completions", json=body | GREEDY).json()["choices"][0]["text"]
    try:
        made = [json.loads(call) for call in _CALL.findall(text)]
        calls = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in made]
    except (ValueError, KeyError, TypeError):
        calls = []
    return {"calls": calls, "text": text}


def confidence_curve(tasks, outcomes, same):
    """Each argument of a call whose tool is asked for once: its confidence, and whether it is right."""
    fields = []
    for task in tasks:
        outcome = outcomes[task["id"]]
        confidence = {field["pointer"]: field["probability"] for field in outcome.get("confidence") or ()}
        for number, call in enumerate(outcome["calls"]):
            answers = [answer["arguments"] for answer in task["answers"] if answer["name"] == call["name"]]
            for key, value in json.loads(call["arguments"]).items() if answers else ():
                if (probability := confidence.get(f"/{number}/{key}")) is not None:
                    options = (option for answer in answers for option in _listed(answer.get(key, [])))
                    fields.append((probability, any(same(value, option) for option in options)))
    wrong = [not right for _, right in sorted(fields)]
    print(f"{len(fields)} fields, {sum(wrong)} wrong. Share of the wrong ones among the least confident:")
    for percent in (5, 10, 20, 30, 50):
        print(f"  {percent}%: {sum(wrong[: len(wrong) * percent // 100]) / max(sum(wrong), 1):.0%}")


def _listed(options):
    return options if isinstance(options, list) else [options]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--flags", default="", help="more flags for wholeturn serve")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--ways", nargs="+", choices=["unmasked", "masked"], default=["unmasked", "masked"])
    parser.add_argument("--results", type=Path, required=True, help="kept as it goes, and resumed from")
    args = parser.parse_args()
    scorer = runpy.run_path(str(args.folder / "run_calls.py"))
    with gzip.open(args.folder / "bfcl.jsonl.gz") as lines:
        tasks = [json.loads(line) for line in lines][: args.count]
    results = json.loads(args.results.read_text()) if args.results.exists() else {}

    if left := [(way, task) for way in args.ways for task in tasks if task["id"] not in results.get(way, ())]:
        with (
            servers.wholeturn(args.model, *shlex.split(args.flags)) as server,
            httpx.Client(base_url=server.url, timeout=1800) as http,
            ThreadPoolExecutor(16) as pool,
        ):
            ask = {"masked": masked, "unmasked": unmasked}
            for (way, task), outcome in zip(
                left, pool.map(lambda job: ask[job[0]](http, job[1]), left), strict=True
            ):
                outcome["right"] = scorer["is_right"](outcome["calls"], task["answers"])
                results.setdefault(way, {})[task["id"]] = outcome
                args.results.write_text(json.dumps(results))

    for way in args.ways:
        print(f"{way}: {sum(results[way][task['id']]['right'] for task in tasks)} of {len(tasks)} right")
    if "masked" in args.ways:
        confidence_curve(tasks, results["masked"], scorer["same"])
    for task in tasks if len(args.ways) == 2 else ():
        free, held = results["unmasked"][task["id"]], results["masked"][task["id"]]
        if free["right"] and not held["right"]:
            print(f"Lost to the masks: {task['id']}\n  without: {free['calls']}\n  with: {held['calls']}")


if __name__ == "__main__":
    main()
