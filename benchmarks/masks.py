"""CPU time of one mask for each family, as a ratio to GLM's in the same run.

    python -m benchmarks.masks

Each family writes the same agent's turn (reasoning, a sentence, and a call that writes a source file) over
Mistral's vocabulary of 131,072 tokens, with its own markers added. An engine pays this for each token.
"""

import json
import time
from pathlib import Path

from tests.support.models import compiler_for, mistral, stand_in
from tests.support.scripted import tokens_of
from tests.support.turns import plan_for, tool
from wholeturn.core.request import ToolCall
from wholeturn.formats.catalog import families
from wholeturn.formats.layout import Layout

ROUNDS = 15
STRING = {"type": "string"}
TOOLS = (
    tool("write_file", path=STRING, content=STRING),
    tool("shell", ["command"], command=STRING, timeout={"type": "integer"}),
    *(tool(f"lookup{n}", query=STRING) for n in range(8)),
)
THOUGHT = (
    "The user wants the helper in `util.py`. It's short, so I will write it whole.\n\nThen I can test it. "
)
SOURCE = Path(json.__file__).with_name("scanner.py").read_text()[:1200] + '\nPAGE = "<p>a <b>b</b></p>"\n'


def turn_of(format):
    layout = Layout(format, {})
    call = ToolCall("", "write_file", json.dumps({"path": "src/util.py", "content": SOURCE}))
    thought = (
        layout.reasoning_open.spell() + THOUGHT * 3 + layout.reasoning_close.spell()
        if format.reasoning
        else ""
    )
    sentence = "" if format.calls.only_at_start else "I'll add `scan()` to the file now, and run the tests.\n"
    return thought + sentence + layout.spell_calls([call])


def timer_of(family):
    model = stand_in(family, base=mistral(13))
    rules, tokens = plan_for(model, tools=TOOLS).rules, tokens_of(model, turn_of(model.layout.format))
    compiler = compiler_for(model)

    def cost_s():
        guide, start = compiler.guide(rules), time.process_time()
        for token in tokens:
            guide.mask()
            assert guide.advance(token)
        return (time.process_time() - start) / len(tokens)

    return cost_s


def main():
    timers = {family: timer_of(family) for family in families()}
    # Families take turns, so that a busy machine slows them all alike.
    rounds = [{family: timer() for family, timer in timers.items()} for _ in range(ROUNDS)]
    costs = {family: (rounds[0][family], min(costs[family] for costs in rounds)) for family in timers}
    print(f"{'family':<14}{'first turn':>12}{'later turns':>14}{'to GLM':>8}")
    for family, (first, later) in costs.items():
        print(f"{family:<14}{first * 1e6:>9.0f} µs{later * 1e6:>11.0f} µs{later / costs['glm47'][1]:>8.1f}")


if __name__ == "__main__":
    main()
