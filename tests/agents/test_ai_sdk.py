"""The Vercel AI SDK's default provider, which relies on stored responses."""

import pytest

from tests.agents.stage import MODULES, Turn, call, documented

pytestmark = pytest.mark.slow


def test_a_tool_loop_keeps_its_reasoning_and_text(stage):
    (stage.work / "node_modules").symlink_to(MODULES)
    (stage.work / "loop.mjs").write_text(
        stage.local(documented("js", "streamText")).replace("my-model", "scripted")
    )
    turns = (
        Turn("I will look.", ("tide", {"harbour": "Bergen"})),
        call("tide", harbour="Brest"),
        Turn("High."),
    )
    done = stage.run(["node", "loop.mjs"], turns)
    assert done.stdout.endswith("Let me see.I will look.Let me see.Let me see.High.")
    assert all(
        text in stage.actor.prompts[2] for text in ("I will look.", "Bergen has 1.83", "Brest has 1.83")
    )
