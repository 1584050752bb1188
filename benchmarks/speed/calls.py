"""Right tool calls a second, beside llama.cpp with the same weights in the same class of precision.

    python -m benchmarks.speed.calls FOLDER --llama-server PATH --gguf 16=f16.gguf 8=q8_0.gguf 4=q4_0.gguf

FOLDER holds bfcl.jsonl.gz and its scorer, run_calls.py. Each cell starts its two servers afresh, in turn.
"""

import argparse
import gzip
import json
import runpy
import shlex
from pathlib import Path

from benchmarks.speed import servers

FLAGS = {"16": [], "8": ["--quantization", "int8"], "4": ["--quantization", "int4"]}


def measure(server, run, tasks, clients, extra):
    run(server.url, tasks[-1:], 1, extra | {"max_tokens": 8})  # warms it with a task that is not timed
    ours_s, others_s = server.cpu_s(), servers.cpu_of_others_s()
    outcomes, elapsed_s = run(server.url, tasks[:-1], clients, extra)
    return {
        "right": sum(outcome["right"] for outcome in outcomes),
        "errors": sum("error" in outcome for outcome in outcomes),
        "seconds": round(elapsed_s, 1),
        "cpu_s": round(server.cpu_s() - ours_s, 1),
        "peak_mib": server.peak_bytes >> 20,
        "startup_s": round(server.startup_s, 1),
        "cores_busy_elsewhere": round((servers.cpu_of_others_s() - others_s) / elapsed_s, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--llama-server", help="the peer's binary; without it only wholeturn is measured")
    parser.add_argument("--gguf", nargs="+", default=[], metavar="BITS=PATH", help="the model, for the peer")
    parser.add_argument("--bits", nargs="+", choices=FLAGS, default=list(FLAGS))
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--count", type=int, default=60, help="tasks, from the start of the file")
    parser.add_argument("--extra", type=json.loads, default={}, help="fields to add to each request")
    parser.add_argument("--flags", default="", help="more flags for wholeturn serve")
    parser.add_argument("--llama-flags", default="", help="more flags for llama-server")
    parser.add_argument("--only", choices=["wholeturn", "llama.cpp"])
    args = parser.parse_args()
    files = dict(entry.split("=", 1) for entry in args.gguf)
    if args.llama_server and (missing := set(args.bits) - files.keys()):
        parser.error(f"--gguf needs a file for {min(missing)} bits")

    run = runpy.run_path(str(args.folder / "run_calls.py"))["run"]
    with gzip.open(args.folder / "bfcl.jsonl.gz") as lines:
        tasks = [json.loads(line) for line in lines]
    tasks = [*tasks[:-1][: args.count], tasks[-1]]
    for bits in args.bits:
        for clients in args.clients:
            both = {"wholeturn": servers.wholeturn(args.model, *FLAGS[bits], *shlex.split(args.flags))}
            if args.llama_server:
                flags = ["--jinja", *shlex.split(args.llama_flags)]
                both["llama.cpp"] = servers.llama_cpp(args.llama_server, files[bits], clients, *flags)
            for name in [args.only] if args.only else both:
                with both[name] as server:
                    figures = measure(server, run, tasks, clients, args.extra)
                print(f"{bits} bits, {clients} clients, {name}:", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
