"""wholeturn in front of an engine that applies no masks, beside that engine alone, on real weights.

    python -m benchmarks.unmasked llama MODEL.gguf budgets blind probe --data DATA
    python -m benchmarks.unmasked vllm MODEL calls --data DATA

One engine serves both sides. Cost is the CPU time of all processes, on one thread of the engine.
"""

import argparse
import gzip
import json
import math
import random
import re
import runpy
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import jsonschema_rs
import psutil
from tqdm import tqdm

from benchmarks.front_end import cpu_s
from tests.support import llama, sglang, vllm
from tests.support.commands import running, serve, status_of
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.request import Constraint
from wholeturn.core.source import ModelSource
from wholeturn.grammar.guide import Compiler
from wholeturn.model.loading import load_model
from wholeturn.planning.compiling import compile_constraint
from wholeturn.planning.tool_admission import ConstraintSpec

ALONE, OURS = "the engine alone", "wholeturn"
CONTEXT_TOKENS, CLIENTS = 4096, 8
SHORTEST_TOKENS = range(10, 61)  # below that, a tenth more is not even one token
SCHEMA_CHARS = 2000
TASKS_A_TURN = 8  # the sides take turns, so that drift falls on both


class Bench:
    def __init__(self, args, urls, processes):
        self.args, self.urls, self.processes = args, urls, processes

    @contextmanager
    def metered(self, spent):
        def read():
            page = httpx.get(f"{self.urls[OURS]}/metrics").text
            repairs = float(re.search(r"^wholeturn:repairs_total\S+ (\S+)", page, re.MULTILINE)[1])
            engine_s, own_s = map(cpu_s, self.processes)
            return {"cpu_s": engine_s + own_s, "own_s": own_s, "repairs": repairs}

        before = read()
        yield
        spent.update({name: value - before[name] for name, value in read().items()})

    def rows(self, name):
        with gzip.open(self.args.data / name) as lines:
            return [json.loads(line) for line in lines]

    def schemas(self):
        """Small schemas in a seeded order, each with the length of its shortest instance."""
        model = load_model(ModelSource(self.args.model))
        compiler, rows = Compiler(model.vocabulary), self.rows("schemas/maskbench.jsonl.gz")
        random.Random(0).shuffle(rows)
        for schema in (row["schema"] for row in rows if len(json.dumps(row["schema"])) <= SCHEMA_CHARS):
            with suppress(RequestError, ValueError, jsonschema_rs.ReferencingError):
                judge = jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
                compiled = compile_constraint(
                    ConstraintSpec(True, Constraint("json", schema)), model, compiler, Limits()
                )
                if compiled.shortest and len(compiled.shortest.tokens) in SHORTEST_TOKENS:
                    yield schema, judge, len(compiled.shortest.tokens)

    def fill(self, side, cases, budget, **fields):
        if side not in self.args.sides:
            return

        def attempt(case):
            schema, judge, shortest = case
            body = {
                "messages": [{"role": "user", "content": "Write an example, as JSON."}],
                "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
                "max_tokens": budget(shortest),
                "temperature": 0,
            }
            reply = httpx.post(f"{self.urls[side]}/v1/chat/completions", json=body | fields, timeout=900)
            if reply.is_error:
                return Counter(refused=1)
            answer, valid = reply.json(), False
            tokens = answer["usage"]["completion_tokens"]
            with suppress(ValueError, TypeError):
                valid = judge.is_valid(json.loads(answer["choices"][0]["message"]["content"]))
            return Counter(valid=valid and tokens <= body["max_tokens"], tokens=tokens)

        with self.metered(spent := Counter()), ThreadPoolExecutor(CLIENTS) as pool:
            for outcome in (bar := tqdm(pool.map(attempt, cases), total=len(cases), mininterval=10)):
                spent.update(outcome)
                bar.set_postfix(valid=spent["valid"], refresh=False)
        print(
            f"  {side}{f', {fields}' if fields else ''}: {spent['valid']} valid, {spent['refused']} refused, "
            f"{spent['tokens']} tokens, {spent['cpu_s']:.0f} s of CPU ({spent['own_s']:.1f} ours), "
            f"{spent['repairs'] / len(cases):.1f} repairs a request"
        )

    def budgets(self):
        cases = [case for _, case in zip(range(self.args.count or 120), self.schemas(), strict=False)]
        print(f"{len(cases)} schemas at 1.1 times their shortest instance")
        for side, fields in ((ALONE, {}), (OURS, {"show_schema": False})):  # the same prompt for both
            self.fill(side, cases, lambda shortest: math.ceil(1.1 * shortest), **fields)

    def blind(self):
        cases = [case for _, case in zip(range(self.args.count or 8), self.schemas(), strict=False)]
        print(f"{len(cases)} schemas in 128 tokens, for a model that is not shown them and one that is")
        for side, fields in ((ALONE, {}), (OURS, {"show_schema": False}), (OURS, {"show_schema": True})):
            self.fill(side, cases, lambda _: 128, **fields)

    def calls(self):
        run = runpy.run_path(str(self.args.data / "calls/run_calls.py"))["run"]
        tasks = self.rows("calls/bfcl.jsonl.gz")[: self.args.count or 200]
        spent, wrong = {side: Counter() for side in self.urls}, {side: [] for side in self.urls}
        for start in range(0, len(tasks), TASKS_A_TURN):
            for side, url in self.urls.items():
                apart = {"cache_salt": side.replace(" ", "-")} if self.args.engine != "llama" else {}
                with self.metered(spent[side]):
                    outcomes, _ = run(url, tasks[start : start + TASKS_A_TURN], self.args.clients, apart)
                wrong[side] += [outcome["id"] for outcome in outcomes if not outcome["right"]]
            self.report_calls(min(start + TASKS_A_TURN, len(tasks)), spent, wrong)

    def report_calls(self, count, spent, wrong):
        for side in self.urls:
            print(
                f"{side}: {count - len(wrong[side])} of {count} right, {spent[side]['cpu_s']:.0f} "
                f"CPU s ({spent[side]['own_s']:.1f} ours), "
                f"{spent[side]['repairs'] / count:.2f} repairs a request. Wrong: {wrong[side]}"
            )

    def values(self):
        run = runpy.run_path(str(self.args.data / "values/run_values.py"))["run"]
        cases = list(map(json.loads, (self.args.data / "values/values.jsonl").read_bytes().splitlines()))

        def scored(url, case):
            try:
                return run(url, [case])
            except httpx.HTTPStatusError:
                return Counter({(case["kind"], "server error"): 1})

        cases = cases[:: len(cases) // (self.args.count or len(cases))]
        for side in self.args.sides:
            with ThreadPoolExecutor(self.args.clients) as pool:
                counts = sum(pool.map(partial(scored, self.urls[side]), cases), Counter())
            print(side, sorted(counts.items()))

    def probe(self):
        for side in self.args.sides:
            words = sys.executable, "-m", "wholeturn", "probe", self.urls[side], "--strict-tools", "--risky"
            report = subprocess.run(
                [*words, f"--timeout={self.args.timeout}", "--json"], capture_output=True, check=False
            )
            probes = json.loads(report.stdout)["probes"]
            print(f"{side}: {sum(each['result'] == 'pass' for each in probes)} of {len(probes)} probes pass")
            for each in probes:
                if each["result"] != "pass":
                    print(f"  {each['name']}: {each['result']}, {each['detail']}")


def engine_command(args, port):
    """A shared cache would favour the second side: llama-server has none, and others get salts."""
    if args.engine == "llama":
        words = [llama.PROGRAM, "--model", args.model, "--threads", 1, "--jinja", "--cache-ram", 0]
        words += ["--ctx-size", CONTEXT_TOKENS * args.clients, "--parallel", args.clients]
        return running(*words, "--host", "127.0.0.1", "--port", port)
    if args.engine == "sglang":
        flags = "--context-length", CONTEXT_TOKENS, "--max-total-tokens", 4 * CONTEXT_TOKENS
        return running(*sglang.Server(args.model, port, (*flags, "--tool-call-parser", "hermes")).command)
    words = [vllm.PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", args.model, *vllm.CPU_FLAGS]
    words += [
        "--max-model-len",
        CONTEXT_TOKENS // 2,
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
    ]
    return running(*words, "--host", "127.0.0.1", "--port", port, environment=vllm.REAL_WEIGHTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", choices=["llama", "sglang", "vllm"])
    parser.add_argument("model")
    parser.add_argument("parts", nargs="+", choices=["budgets", "blind", "calls", "values", "probe"])
    parser.add_argument("--data", type=Path, required=True, help="the folder with schemas/ and calls/")
    parser.add_argument("--count", type=int, help="schemas or tasks")
    parser.add_argument("--clients", type=int, default=4, help="for calls, and llama-server's slots")
    parser.add_argument("--sides", nargs="+", default=[OURS, ALONE], help="those to run, except for calls")
    parser.add_argument("--timeout", type=int, default=400, help="seconds for one probe")
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        engine, url = stack.enter_context(engine_command(args, port)), f"http://127.0.0.1:{port}"
        engine.wait_for(lambda: status_of(f"{url}/health") == 200)
        ours = stack.enter_context(serve(args.model, "--upstream", url))
        processes = [psutil.Process(command.process.pid) for command in (engine, ours)]
        bench = Bench(args, {ALONE: url, OURS: ours.url}, processes)
        for part in args.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
