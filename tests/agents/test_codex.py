"""The real Codex, with the manual's settings."""

import json

import pytest

from tests.agents.stage import MCP_COMMAND, MODULES, SUMMARY, ZEROS, call, documented, prose

pytestmark = pytest.mark.slow

QUIET = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = { apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false }
sandbox_mode = "danger-full-access"  # its sandbox needs rights that a container lacks
"""


def codex(stage, *turns, then=None, idle_s=60, flags=(), **catalog):
    home = stage.home / ".codex"
    home.mkdir(exist_ok=True)
    settings = stage.local(documented("toml", "model_provider")).replace("my-model", "scripted")
    mcp = f"[mcp_servers.coast]\ncommand = {MCP_COMMAND[0]!r}\nargs = {MCP_COMMAND[1:]!r}\nrequired = true\n"
    (home / "config.toml").write_text(f"{QUIET}{settings}stream_idle_timeout_ms = {idle_s * 1000}\n{mcp}")
    models = json.loads(stage.local(documented("json", "slug")).replace("my-model", "scripted"))
    models["models"][0] |= catalog
    (home / "models.json").write_text(json.dumps(models))
    asking = ["resume", "--last", then] if then else ["Do the work."]
    return stage.run([MODULES / ".bin/codex", "exec", "--skip-git-repo-check", *flags, *asking], turns)


def patch(*lines, pause_s=0):
    return call("apply_patch", pause_s, input="\n".join(["*** Begin Patch", *lines, "*** End Patch\n"]))


def adding(name, text, **options):
    return patch(f"*** Add File: {name}", *(f"+{line}" for line in text.splitlines()), **options)


def test_it_reads_patches_calls_mcp_and_writes_a_table_of_zeros(stage):
    (stage.work / "note.txt").write_text("low water\n")
    done = codex(
        stage,
        call("exec_command", cmd="cat note.txt"),
        patch("*** Update File: note.txt", "@@", "-low water", '+high "water" é'),
        call("mcp__coast__tide", harbour="Bergen"),
        adding("zeros.csv", ZEROS),
    )
    assert done.returncode == 0
    assert (stage.work / "note.txt").read_text() == 'high "water" é\n'
    assert (stage.work / "zeros.csv").read_text() == ZEROS
    assert "low water" in stage.actor.prompts[1] and "Bergen has 1.83 m" in stage.actor.prompts[3]


def test_it_finds_an_mcp_tool_by_search(stage):
    turns = call("tool_search", query="tide harbour"), call("mcp__coast__tide", harbour="Brest")
    assert codex(stage, *turns, supports_search_tool=True).returncode == 0
    first, second, third = stage.actor.prompts
    assert ("Bergen" in first, "Bergen" in second, "Brest has 1.83 m" in third) == (False, True, True)


def test_a_second_agent_gets_its_task(stage):
    spawn = call("collaboration__spawn_agent", task_name="boats", message="Count the boats.")
    wait = call("exec_command", cmd="sleep 2")  # one for each agent, since either may ask first
    assert codex(stage, spawn, wait, wait, flags=["--enable", "multi_agent_v2"]).returncode == 0
    assert any(
        "Count the boats." in prompt.rpartition("<|user|>")[2].partition("<|assistant|>")[0]
        for prompt in stage.actor.prompts
    )


def test_a_call_outlasts_its_idle_limit(stage):
    assert codex(stage, adding("slow.txt", prose(30), pause_s=5), idle_s=2).returncode == 0
    assert (stage.work / "slow.txt").read_text().strip() == prose(30)
    assert len(stage.actor.prompts) == 2


@pytest.mark.parametrize(
    ("cut", "told"),
    [
        (adding("cut.txt", prose(900)), "invalid patch"),
        (call("exec_command", cmd=f"touch cut.txt # {prose(900)}"), "failed to parse"),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_cut_call_is_not_run_and_is_tried_again(stage, cut, told, streamed):
    stage.limit_answers(500)
    if streamed:
        stage.stream_arguments()
    assert codex(stage, cut, adding("short.txt", "Short.")).returncode == 0
    assert sorted(file.name for file in stage.work.iterdir()) == ["short.txt"]
    assert told in stage.actor.prompts[1].rpartition("<tool_response>")[2]


@pytest.mark.parametrize("overflow", ["prompt", "call"])
def test_an_overflow_compacts(stage, overflow):
    (stage.work / "big.txt").write_text(prose(5600 if overflow == "prompt" else 4000))
    turns = [call("exec_command", cmd="cat big.txt")] + [adding("cut.txt", prose(2500))] * (
        overflow == "call"
    )
    # Codex is told of a larger context than there is, or it would compact ahead of time.
    done = codex(stage, *turns, adding("after.txt", "After."), context_window=200_000)
    if done.returncode:
        assert "context window" in done.stdout
        done = codex(stage, adding("after.txt", "After."), then="Go on.", context_window=200_000)
    assert (
        done.returncode == 0 and (stage.work / "after.txt").exists() and not (stage.work / "cut.txt").exists()
    )
    assert SUMMARY in stage.actor.prompts[-1]
