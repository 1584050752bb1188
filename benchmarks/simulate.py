"""Run the deterministic simulator for many seeds, or replay one. Ctrl-C stops it and reports so far.

python -m benchmarks.simulate --requests 1000000
"""

import argparse
from collections import Counter
from contextlib import suppress

from tqdm import tqdm

from tests.simulation.world import simulate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--requests", type=int, default=1, help="go on to further seeds until this many have run"
    )
    args = parser.parse_args()
    counts: Counter[str] = Counter()
    seed = args.seed
    with tqdm(total=args.requests, unit="request", mininterval=5) as bar, suppress(KeyboardInterrupt):
        while counts["requests"] < args.requests:
            counts += simulate(seed).counts
            seed += 1
            bar.update(counts["requests"] - bar.n)
    print(f"{seed - args.seed} seeds from {args.seed} on kept every check.")
    for name, count in sorted(counts.items()):
        print(f"{count:>10,}  {name}")


if __name__ == "__main__":
    main()
