"""Run the deterministic simulator for many seeds, or replay one.

python -m benchmarks.simulate --requests 1000000
"""

import argparse
import itertools
from collections import Counter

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
    with tqdm(total=args.requests, unit="request") as bar:
        for seed in itertools.count(args.seed):
            counts += simulate(seed).counts
            bar.update(counts["requests"] - bar.n)
            if counts["requests"] >= args.requests:
                break
    print(f"Seeds {args.seed} to {seed} kept every check.")
    for name, count in sorted(counts.items()):
        print(f"{count:>10,}  {name}")


if __name__ == "__main__":
    main()
