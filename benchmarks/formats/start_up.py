"""What learning adds to start-up: the time to choose a model's format, with the template's samples.

python -m benchmarks.formats.start_up [MODEL]
"""

import os
import sys
from statistics import median

from wholeturn.core.source import ModelSource
from wholeturn.model import choosing
from wholeturn.model.bounded import run_bounded
from wholeturn.model.loading import evidence_of, load_model
from wholeturn.model.probe import probe_template

ROUNDS = 5


def cost_s(model, parser):
    """On the clock, and in CPU time with that of the workers."""
    before = os.times()
    run_bounded(probe_template, model.prompts.template)
    choosing.choose_format(evidence_of(model), parser)
    after = os.times()
    return after.elapsed - before.elapsed, sum(after[:4]) - sum(before[:4])


def main(name="ibm-granite/granite-4.0-350m"):
    model = load_model(ModelSource(name))
    for label, parser in (("no flags", None), ("learned", "learned")):
        clock, cpu = map(median, zip(*(cost_s(model, parser) for _ in range(ROUNDS)), strict=True))
        print(f"{label:<10}{clock:.2f} s, {cpu:.2f} s of CPU (medians of {ROUNDS})")


if __name__ == "__main__":
    main(*sys.argv[1:])
