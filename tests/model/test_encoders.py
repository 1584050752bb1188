"""Models that ship a Python encoder get the prompt from our template that vLLM's copy of it makes."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from wholeturn.model.template import Template
from wholeturn.model.template_source import own_template

PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "Où"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PLACE}}]
SYSTEM, ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Weather?"}
ANSWER = {"role": "assistant", "content": "Cold.", "reasoning": "So."}


def conversations(encode):
    """`encode` gives a call's arguments the form that their reader wants."""
    made = [
        {"id": id, "type": "function", "function": {"name": "look", "arguments": encode(arguments)}}
        for id, arguments in (("a", {"place": "Bø", "days": [1, None]}), ("b", {}))
    ]
    calls = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": made}
    results = [{"role": "tool", "tool_call_id": id, "content": f"Snow {id}"} for id in "ab"]
    return [
        ([ASK], None),
        ([SYSTEM, ASK, ANSWER, ASK], None),
        ([ASK], TOOLS),
        ([SYSTEM, ASK, calls, *results], TOOLS),
        ([SYSTEM, ASK, calls, *results, ANSWER, ASK], TOOLS),
    ]


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("mode", ["deepseek_v32", "deepseek_v4", "deepseek_v41"])
def test_deepseeks_prompt_equals_its_encoders(tmp_path, mode, thinking):
    found = (
        Path(__file__).parents[2].glob(f".venv-vllm/lib/*/site-packages/vllm/tokenizers/{mode}_encoding.py")
    )
    encoder = shutil.copy(next(found, None) or pytest.skip("vLLM is not set up"), tmp_path / "encoding.py")
    encode_messages = runpy.run_path(str(encoder))["encode_messages"]
    template = Template(own_template(mode, tmp_path), {})
    for (ours, tools), (theirs, _) in zip(conversations(dict), conversations(json.dumps), strict=True):
        theirs = [m | {"reasoning_content": m["reasoning"]} if "reasoning" in m else m for m in theirs]
        if tools:  # as vLLM attaches them
            own_message = mode == "deepseek_v32" or theirs[0] is not SYSTEM
            theirs = [{"role": "system", "content": ""}] * own_message + theirs
            theirs[0] = theirs[0] | {"tools": tools}
        options = {"reasoning_effort": "high" if thinking else None}
        if mode == "deepseek_v32":
            options = {"drop_thinking": theirs[-1] is ASK}
        expected = encode_messages(theirs, thinking_mode="thinking" if thinking else "chat", **options)
        variables = {"messages": ours, "tools": tools, "thinking": thinking, "add_generation_prompt": True}
        assert template.render(variables) == expected
