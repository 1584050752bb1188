"""Runs each workload on wholeturn and then on llama.cpp, and prints the figures.

    python -m benchmarks.speed --llama-server PATH --gguf PATH

Each cell is measured on both servers back to back, so that a machine whose speed drifts treats them alike.
"""

import argparse
import asyncio
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import httpx

from benchmarks.speed import clients, servers
from benchmarks.speed.plot import draw
from benchmarks.speed.workloads import AGENT_TURNS, WARM_UP_SEED, WORKLOADS, call_schema, tool_list, tools

EXTRAS = ("tool_list", "generate")


def conversations_for(workload, count):
    """Warm-up, which fills every slot's cache with the shared prefix, and then what is timed."""
    make = WORKLOADS[workload]
    rounds = 1 if workload == "agent" or count > 8 else 3
    timed = max(16 // (AGENT_TURNS if workload == "agent" else 1), count * rounds)
    return [make(WARM_UP_SEED + seed)[:1] for seed in range(count)], [make(seed) for seed in range(timed)]


def for_peer(request, our_url):
    """llama.cpp cannot call tools with this model. It gets our prompt, token for token, and a schema."""
    if "tools" not in request:
        return request
    body = {key: request[key] for key in ("messages", "tools")}
    prompt = httpx.post(f"{our_url}/tokenize", json=body, verify=False).raise_for_status().json()["tokens"]
    return {
        "prompt": prompt,
        "json_schema": call_schema(request["tools"]),
        "max_tokens": request["max_tokens"],
    }


def measure(server, count, warm_up, timed, requests):
    asyncio.run(clients.converse(server.url, warm_up, count))
    before_s = servers.cpu_of_others_s()
    answers, elapsed_s = asyncio.run(clients.converse(server.url, timed, count))
    return clients.summarise(requests, answers, elapsed_s) | {
        "peak_mib": server.peak_bytes >> 20,
        "startup_s": round(server.startup_s, 1),
        "cores_busy_elsewhere": round((servers.cpu_of_others_s() - before_s) / elapsed_s, 2),
    }


def compare(args, workload, count):
    both = conversations_for(workload, count)
    requests = [request for conversation in both[1] for request in conversation]
    with servers.wholeturn(args.model, *shlex.split(args.flags)) as server:
        cell = {"wholeturn": measure(server, count, *both, requests)}
        both = [[[for_peer(request, server.url) for request in turns] for turns in part] for part in both]
    if args.llama_server:
        with servers.llama_cpp(args.llama_server, args.gguf, count, *shlex.split(args.llama_flags)) as server:
            cell["llama.cpp"] = measure(server, count, *both, requests)
    return cell


def time_tool_lists(args):
    """The time to one token with a list of 20 tools, the first time that it is seen and the second."""
    requests = [
        [
            tools(2 * trial + again)[0]
            | {"tools": tool_list(prefix=f"{prefix}_"), "tool_choice": "auto", "max_tokens": 1}
        ]
        for trial, prefix in enumerate(["warm", "app", "team", "home", "work", "shop"])
        for again in range(2)
    ]
    with servers.wholeturn(args.model, *shlex.split(args.flags)) as server:
        answers, _ = asyncio.run(clients.converse(server.url, requests, 1))
    return {
        name: round(statistics.median(answer.total_s for answer in answers[first::2]), 3)
        for name, first in (("unseen_s", 2), ("seen_s", 3))
    }


def time_generate(args):
    command = [sys.executable, "-m", "benchmarks.speed.generate", args.model]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-server", help="the peer's binary; without it only wholeturn is measured")
    parser.add_argument("--gguf", help="the same model, converted for the peer")
    parser.add_argument("--flags", default="", help="more flags for wholeturn serve")
    parser.add_argument("--llama-flags", default="", help="more flags for llama-server")
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *EXTRAS], default=[*WORKLOADS, *EXTRAS])
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--results", type=Path, help="a JSON file that gathers the figures of several runs")
    parser.add_argument("--plot", type=Path, help="an image to draw them in")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf go together")

    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}

    def record(name, figures):
        print(name, json.dumps(figures), flush=True)
        results[name] = figures
        if args.results:
            args.results.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")

    for name in args.only:
        if name in WORKLOADS:
            for count in args.clients:
                record(f"{name}/{count}", compare(args, name, count))
        else:
            record(name, time_tool_lists(args) if name == "tool_list" else time_generate(args))
    if args.plot:
        draw(results, args.plot)


main()
