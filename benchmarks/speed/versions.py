"""Start-up and records a second, beside another checkout of wholeturn.

python -m benchmarks.speed.versions OTHER_CHECKOUT/src
"""

import argparse
import asyncio
import json
import time

from benchmarks.speed import clients, servers
from benchmarks.speed.workloads import WARM_UP_SEED, records

HELLO = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 4}


def time_records(server, count, total, fields):
    def requests(seeds):
        return [[records(seed)[0] | fields] for seed in seeds]

    asyncio.run(clients.converse(server.url, requests([WARM_UP_SEED]), 1))
    timed, before_s = requests(range(count * total, (count + 1) * total)), server.cpu_s()
    answers, elapsed_s = asyncio.run(clients.converse(server.url, timed, count))
    figures = clients.summarise([request for (request,) in timed], answers, elapsed_s)
    return figures | {"cpu_s": round(server.cpu_s() - before_s, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", help="the folder that holds the other version's package")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", nargs="*", type=int, default=[1, 8], help="none, for start-up alone")
    parser.add_argument("--count", type=int, default=16, help="records in each cell")
    args = parser.parse_args()

    ways = [("other", args.other, {}), ("default", None, {}), ("fixed", None, {"json_layout": "fixed"})]
    for name, source, fields in ways if args.clients else ways[:2]:
        started_s = time.perf_counter()
        with servers.wholeturn(args.model, source=source) as server:
            asyncio.run(clients.converse(server.url, [[HELLO]], 1))
            elapsed_s = time.perf_counter() - started_s
            print(f"{name}: first answer after {elapsed_s:.1f} s, and {server.cpu_s():.1f} s of CPU")
            for count in args.clients:
                figures = time_records(server, count, args.count, fields)
                print(f"{name}, {count} clients:", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
