"""What learning adds to start-up: the time to choose a model's format, with the template's samples.

python -m benchmarks.formats.start_up [MODEL]
"""

import sys
import time

from wholeturn.core.source import ModelSource
from wholeturn.model import choosing
from wholeturn.model.loading import evidence_of, load_model

ROUNDS = 5


def cost_s(model, parser):
    choosing._render_samples.cache_clear()
    start = time.perf_counter()
    choosing.choose_format(evidence_of(model), parser)
    return time.perf_counter() - start


def main(name="ibm-granite/granite-4.0-350m"):
    model = load_model(ModelSource(name))
    for label, parser in (("no flags", None), ("learned", "learned")):
        costs = sorted(cost_s(model, parser) for _ in range(ROUNDS))
        print(f"{label:<10}median {costs[ROUNDS // 2]:.2f} s, slowest {costs[-1]:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
