"""`wholeturn formats`: list the families, or try a model's format against its own template."""

import argparse
import json
import operator
from dataclasses import replace
from itertools import groupby, takewhile

from wholeturn.core.errors import RequestError
from wholeturn.core.events import CallMade
from wholeturn.core.job import Step
from wholeturn.core.limits import Limits
from wholeturn.core.request import Chat, Message, Request, Tool, ToolCall
from wholeturn.core.source import ModelSource
from wholeturn.core.vocabulary import Vocabulary
from wholeturn.formats.catalog import families
from wholeturn.formats.description import as_toml
from wholeturn.grammar.guide import Compiler
from wholeturn.model.capabilities import SAMPLE_ARGUMENTS, SAMPLE_TOOL
from wholeturn.model.choosing import ODD_SAMPLES, misread_samples
from wholeturn.model.loading import Model, evidence_of, load_model
from wholeturn.planning.compiling import compile_constraint
from wholeturn.planning.plan import Plan
from wholeturn.planning.prompt import render_prompt
from wholeturn.planning.tool_admission import ConstraintSpec
from wholeturn.turn.turn import Turn

_CONTEXT_TOKENS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a hub name or a folder; no weights are fetched")
    parser.add_argument("--tool-call-parser", help="a family, vLLM's name for it, a .toml file, or learned")
    parser.add_argument(
        "--toml", action="store_true", help="print the description even if it is a bundled one"
    )
    parser.add_argument("--tokenizer", help="a hub name or a folder, if the tokenizer is not the model's")
    parser.add_argument("--tokenizer-mode", default="auto", help="as for wholeturn serve")
    parser.add_argument("--reasoning-parser", help="vLLM's name for a way of marking reasoning")
    parser.add_argument("--chat-template", help="a file, or the template itself")
    parser.add_argument("--trust-remote-code", action="store_true")


def run(args: argparse.Namespace) -> int:
    if args.model is None:
        _list_families()
        return 0
    source = ModelSource(
        args.model,
        trust_remote_code=args.trust_remote_code,
        tokenizer=args.tokenizer,
        tokenizer_mode=args.tokenizer_mode,
        chat_template=args.chat_template,
        format=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
    )
    model = load_model(source)
    fault = check_against_template(model)
    # Beside a description the facts are comments, so that the whole output can be saved and passed back.
    describes = args.toml or model.origin == "learned"
    for label, value in [
        *_facts(model),
        ("check", f"FAILED: {fault}" if fault else "a sample call reads back"),
    ]:
        print(f"{'# ' * describes}{label:<11}{value}")
    if describes:
        print(f"\n{as_toml(model.layout.format)}", end="")
    return bool(fault)


def _list_families() -> None:
    rows = [("format", "arguments", "also named", "models")]
    rows += [(f.name, f.arguments.encoding, ", ".join(f.parsers), f.models) for f in families().values()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _facts(model: Model) -> list[tuple[str, str]]:
    format, markers = model.layout.format, model.layout.markers.by_spelling
    facts = [
        ("format", f"{format.name} ({format.models})" if format.models else format.name),
        ("arguments", format.arguments.encoding),
        (
            "reasoning",
            f"{format.reasoning.open[0]!r} to {format.reasoning.close[0]!r}" if format.reasoning else "none",
        ),
        ("markers", ", ".join(f"{s} = {'text' if m.token is None else m.token}" for s, m in markers.items())),
        ("ends", ", ".join(f"{model.vocabulary.token_bytes[end].decode()} = {end}" for end in model.end_ids)),
    ]
    if model.prompts:
        capabilities = model.prompts.capabilities
        facts.append(("tools", "shown by the template" if capabilities.shows_tools else "shown by wholeturn"))
        facts.append(
            (
                "history",
                f"arguments as {capabilities.arguments}"
                if capabilities.arguments
                else "written by wholeturn",
            )
        )
    return facts


def check_against_template(model: Model) -> str | None:
    """Have the template write a call, and read that back as if the model had. Returns what went wrong."""
    if model.prompts is None:
        return "the model has no chat template"
    tool = Tool(**SAMPLE_TOOL)
    call = ToolCall("sample001", tool.name, json.dumps(SAMPLE_ARGUMENTS))
    question = Chat((Message("user", "A question."),), (tool,))
    answered = (
        *question.messages,
        Message("assistant", calls=(call,)),
        Message("tool", "Done.", call_id=call.id),
    )
    try:
        asked = render_prompt(Request("", question), model)
        written = model.encode(replace(question, messages=answered))
    except RequestError as error:
        return error.message
    if model.prompts.capabilities.writes_other_calls and model.layout.format.taught:
        return "the template spells calls in another way than this format does"
    misread = misread_samples(model.layout.format, evidence) if (evidence := evidence_of(model)) else {}
    if faults := [name for name in misread if name not in ODD_SAMPLES]:
        return f"the template's sample {faults[0]!r} does not read back: {misread[faults[0]]}"

    compiler, limits = Compiler(model.vocabulary), Limits()
    request = Request("", replace(question, tool_choice="required"))
    compiled = compile_constraint(ConstraintSpec.of(request), model, compiler, limits)
    plan = Plan(
        request,
        model,
        compiled,
        replace(asked, start="text" if asked.start == "text" else "closed"),
        _CONTEXT_TOKENS,
        "report",
    )
    # History may differ from the prompt before the call, as by an empty reasoning block: try each start.
    shared = sum(takewhile(bool, map(operator.eq, asked.tokens, written)))
    rest = _by_character(written[max(shared - 1, 0) :], model.vocabulary)
    for start in range(len(rest)):
        turn = Turn(plan, compiler, limits, None, "")
        turn.next_job()
        for event in turn.feed(Step(tuple(rest[start:]))):
            if isinstance(event, CallMade) and json.loads(event.call.arguments) == SAMPLE_ARGUMENTS:
                return None
    ending = model.vocabulary.spell(written[-60:]).decode(errors="replace")
    return f"the grammar refuses the template's call: ...{ending!r}"


def _by_character(tokens: list[int], vocabulary: Vocabulary) -> list[int]:
    """The same text, with no token that straddles the start or the end of a call."""
    split: list[int] = []
    for is_control, run in groupby(tokens, key=vocabulary.control_ids.__contains__):
        if is_control:
            split += run
        else:
            split += (
                t for char in vocabulary.spell(run).decode(errors="ignore") for t in vocabulary.encode(char)
            )
    return split
