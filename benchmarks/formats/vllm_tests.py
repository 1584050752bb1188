"""Replays the model outputs in vLLM's parser tests, and lists each that we read otherwise, with the reason.

    python -m benchmarks.formats.vllm_tests [-v]

It fetches vLLM's source archive from PyPI, and needs the environment of `scripts/setup-vllm`. Each output
goes through vLLM's parser, and then token by token through our grammar and parser, with the tools that vLLM's
calls imply. vLLM's parser for gpt-oss needs a vocabulary that is not on PyPI, so there the output's own
headers are the reference. It exits with 1 if a difference has no known reason.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.formats.templates import ARCHIVES, archived
from tests.support.models import compiler_for, marker_tokens, stand_in
from tests.support.scripted import tokens_of
from tests.support.turns import plan_for, replay
from tests.support.vllm import PYTHON, REAL_WEIGHTS
from wholeturn.core.errors import RequestError
from wholeturn.core.request import Tool
from wholeturn.formats.catalog import families

# A family's test files, vLLM's parser for it, and what shows that a string is an output with a call.
SUITES = {
    "qwen3_xml": ("qwen3coder_tool_parser|qwen3", "qwen3_coder", "<function=."),
    "hermes": ("hermes_tool_parser", "hermes", "<tool_call>."),
    "glm47": ("glm47_moe|glm47_moe_tool_parser", "glm47", "<tool_call>."),
    "glm45": ("glm4_moe_tool_parser", "glm45", "<tool_call>."),
    "gemma4": ("gemma4_tool_parser|gemma4_streaming_reasoning", "gemma4", r"<\|tool_call>."),
    "kimi_k2": ("kimi_k2_tool_parser", "kimi_k2", r"<\|tool_call_begin\|>."),
    "minimax_m2": ("minimax_m2|minimax_m2_tool_parser", "minimax_m2", "<invoke ."),
    "llama3_json": ("llama_json", "llama3_json", '"name":'),
    "pythonic": ("pythonic_tool_parser|llama4_pythonic_tool_parser", "llama4_pythonic", r"\[\w+\("),
    "deepseek_v3": ("deepseekv3_tool_parser", "deepseek_v3", "<｜tool▁call▁begin｜>."),
    "deepseek_v31": ("deepseekv31_tool_parser", "deepseek_v31", "<｜tool▁call▁begin｜>."),
    "deepseek_v32": ("deepseek_v32|deepseekv32_tool_parser", "deepseek_v32", "<｜DSML｜invoke name=..."),
    "deepseek_v4": ("deepseek_v4|deepseekv4_tool_parser", "deepseek_v4", "<｜DSML｜invoke name=..."),
    "deepseek_v41": ("deepseek_v41", "deepseek_v41", "<｜DSML｜ ?invoke name=..."),
    "mistral_v13": ("tool_calls", "mistral", r"\[TOOL_CALLS\] ?\w"),
    "mistral_v3": ("tool_calls", "mistral", r"\[TOOL_CALLS\] ?[\[{]"),
    "harmony": ("harmony", None, r"(?s)<\|channel\|>.*<\|message\|>."),
}
STEERS = {
    "format": "a call with no one reading is taken back, and the model is held to the format",
    "ask": "a value is suspect, so the model is asked again",
    "reasoning": "the output ends in reasoning, so the model is asked for an answer",
}
UNKNOWN = "NO KNOWN REASON"
_HARMONY_CALL = re.compile(r"(?s)to=(?:functions\.)?([\w.-]+).*?<\|message\|>(.*?)(?=<\||\Z)")


def read_by_vllm():
    sources = list(archived(ARCHIVES["vllm"][0], r"/tests/(tool_parsers|parser)/.*test_\w+\.py$"))
    suites = [
        {"file": f"{family}:{name}", "source": source, "parser": parser, "sign": sign}
        | {"markers": marker_tokens(families()[family])}
        for family, (files, parser, sign) in SUITES.items()
        for name, source in sources
        if re.fullmatch(f"test_({files})", name)
    ]
    program = [PYTHON, "-P", Path(__file__).with_name("vllm_readings.py")]
    env = os.environ | REAL_WEIGHTS | {"HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "CRITICAL"}
    done = subprocess.run(
        program, input=json.dumps(suites), env=env, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def their_calls(case):
    """None if some arguments are no JSON object."""
    try:
        calls = [
            (name, json.loads(text))
            for name, text in case.get("calls", _HARMONY_CALL.findall(case["output"]))
        ]
    except ValueError:
        return None
    return calls if all(isinstance(values, dict) for _, values in calls) else None


def implied_tools(calls):
    properties = {name: {} for name, _ in calls}
    for name, values in calls:
        properties[name] |= {key: {} for key in values}
    return tuple(
        Tool(name, None, {"type": "object", "properties": each}) for name, each in properties.items()
    )


def difference(case):
    """The reason for a difference, and a detail. None if there is none."""
    model, calls = stand_in(case["file"].partition(":")[0]), their_calls(case)
    output = case["output"].removeprefix("<|start|>assistant")
    if calls is None:
        return "vLLM delivers arguments that are no JSON object", ""
    closer = model.layout.reasoning_close.as_text
    reasons = (
        closer and closer.spell() in output and model.layout.reasoning_open.as_text.spell() not in output
    )
    try:
        start = "open" if reasons and not model.layout.text_open else "undecided"
        plan = plan_for(model, tools=implied_tools(calls) or (Tool("unused"),), start=start)
    except RequestError as error:
        return "vLLM delivers a name that no tool can have", error.message
    tokens = tokens_of(model, output)
    tokens += [] if tokens[-1] in model.end_ids else model.end_ids[:1]
    guide = compiler_for(model).guide(plan.rules)
    refused = next((token for token in tokens if not guide.advance(token) and not guide.ended), None)
    if refused is not None:
        before, rest = (
            model.vocabulary.spell(part).decode(errors="ignore")
            for part in (guide.tokens, tokens[len(guide.tokens) :])
        )
        if not calls:
            return "vLLM finds no call, and the mask holds the model to the one that it began", ""
        if refused in model.end_ids:
            return "the output stops inside a call, where the mask makes the model go on", before[-40:]
        return why_refused(before, rest, calls), f"{before[-40:]!r} then {rest[:30]!r}"
    ours = replay(plan, tokens)
    if ours.turn.resumes:
        return STEERS[next(iter(ours.turn.resumes))], ""
    if untyped(ours.calls) == untyped(calls):
        return None
    if closure := ours.end.closure:
        return f"the turn is cut, and says so ({closure.cause})", ""
    return UNKNOWN, f"ours {ours.calls} {ours.text!r}, vLLM's {calls}"


def why_refused(before, rest, calls):
    last_word = re.search(r"\w*\Z", before)[0]
    if any(last_word in values for _, values in calls) and before.count(last_word) > 1:
        return "a key is repeated, and the mask refuses that"
    if before.endswith("</arg_key>"):
        return "other whitespace after a key, where the mask writes the template's"
    if rest.lstrip().startswith('"{'):
        return "arguments as a string, where the mask has the model write the object"
    if before.endswith('string="false">'):
        return "a bare word that its tag calls JSON, where the mask asks for JSON"
    return "a call that is broken or names no offered tool: vLLM drops it, and the mask leads to one"


def untyped(value):
    """With no schema, vLLM leaves `7` and `true` as strings."""
    if isinstance(value, list | tuple):
        return list(map(untyped, value))
    if isinstance(value, dict):
        return {key: untyped(member) for key, member in value.items()}
    try:
        return untyped(json.loads(value)) if isinstance(value, str) else value
    except ValueError:
        return value


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-v", action="store_true", help="print each output that differs")
    args, counts = parser.parse_args(), Counter()
    for case in read_by_vllm():
        reason, detail = difference(case) or ("the same calls", None)
        counts[reason] += 1
        if detail is not None:
            print(f"{case['file']}:{case['line']}: {reason}. {detail}".strip())
            if args.v:
                print(f"    {case['output']!r}")
    for reason, count in counts.most_common():
        print(f"{count:5} {reason}")
    return int(UNKNOWN in counts)


if __name__ == "__main__":
    sys.exit(main())
