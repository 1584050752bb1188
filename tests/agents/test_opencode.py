"""The real opencode, with the manual's settings."""

import json
from functools import partial

import pytest

from tests.agents.stage import MCP_COMMAND, MODULES, SUMMARY, ZEROS, call, documented, prose

pytestmark = pytest.mark.slow

SWITCHES = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE", "EXTERNAL_SKILLS")


@pytest.fixture(params=["openai-compatible", "anthropic"])
def opencode(request):
    return partial(run_opencode, f"@ai-sdk/{request.param}")


def run_opencode(package, stage, *turns, idle_s=60, **limit):
    settings = json.loads(stage.local(documented("json", package)).replace("my-model", "scripted"))
    settings |= {
        "share": "disabled",
        "snapshot": False,
        "mcp": {"coast": {"type": "local", "command": MCP_COMMAND}},
    }
    provider = settings["provider"]["wholeturn"]
    provider["options"]["chunkTimeout"] = idle_s * 1000
    provider["models"]["scripted"]["limit"] |= limit
    program = min(MODULES.glob("opencode-linux-*/bin/opencode"))
    switches = {f"OPENCODE_DISABLE_{name}": "1" for name in SWITCHES}
    command = [program, "run", "--pure", "--title", "Work", "Do the work."]
    return stage.run(command, turns, OPENCODE_CONFIG_CONTENT=json.dumps(settings), **switches)


def writing(stage, name, text, **options):
    return call("write", **options, filePath=str(stage.work / name), content=text)


def test_it_reads_edits_calls_mcp_and_writes_a_table_of_zeros(opencode, stage):
    note = stage.work / "note.txt"
    note.write_text("low water\n")
    done = opencode(
        stage,
        call("read", filePath=str(note)),
        call("edit", filePath=str(note), oldString="low water", newString='high "water" é'),
        call("coast_tide", harbour="Bergen"),
        writing(stage, "zeros.csv", ZEROS),
    )
    assert done.returncode == 0
    assert (note.read_text(), (stage.work / "zeros.csv").read_text()) == ('high "water" é\n', ZEROS)
    assert "low water" in stage.actor.prompts[1] and "Bergen has 1.83 m" in stage.actor.prompts[3]


def test_a_call_outlasts_its_idle_limit(opencode, stage):
    assert opencode(stage, writing(stage, "slow.txt", prose(30), pause_s=5), idle_s=2).returncode == 0
    assert (stage.work / "slow.txt").read_text() == prose(30)
    assert len(stage.actor.prompts) == 2


@pytest.mark.parametrize("streamed", [False, True])
def test_a_cut_call_is_not_run_and_is_tried_again(opencode, stage, streamed):
    if streamed:
        stage.stream_arguments()
    turns = writing(stage, "cut.txt", prose(900)), writing(stage, "short.txt", "Short.")
    assert opencode(stage, *turns, output=500).returncode == 0
    assert sorted(file.name for file in stage.work.iterdir()) == ["short.txt"]
    assert "JSON" in stage.actor.prompts[1].rpartition("<tool_response>")[2]


@pytest.mark.parametrize("overflow", ["prompt", "call"])
def test_an_overflow_compacts(opencode, stage, overflow):
    (stage.work / "big.txt").write_text(prose(6000 if overflow == "prompt" else 3500))
    turns = [call("bash", command="cat big.txt")] + [writing(stage, "cut.txt", prose(2500))] * (
        overflow == "call"
    )
    # opencode is told of a larger context than there is, or it would compact ahead of time.
    opencode(stage, *turns, writing(stage, "after.txt", "After."), context=200_000)
    assert (stage.work / "after.txt").exists() and not (stage.work / "cut.txt").exists()
    assert SUMMARY in stage.actor.prompts[-1]
