"""`wholeturn formats`: list the families, or try a model's format against its own template."""

import argparse
import json
import re

from wholeturn.core.errors import RequestError
from wholeturn.core.request import Chat, Message, ToolCall
from wholeturn.core.source import ModelSource
from wholeturn.formats.catalog import families
from wholeturn.formats.description import as_toml
from wholeturn.formats.learning.samples import IDS, NAMES, QUESTION, SAMPLES
from wholeturn.model.choosing import ODD_SAMPLES, misread_samples
from wholeturn.model.loading import Model, evidence_of, load_model
from wholeturn.parsing.round_trip import round_trip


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
        can = model.prompts.capabilities
        facts.append(("tools", "shown by the template" if can.shows_tools else "shown by wholeturn"))
        facts.append(
            ("history", f"arguments as {can.arguments}" if can.arguments else "written by wholeturn")
        )
    return facts


def check_against_template(model: Model) -> str | None:
    """The round trip: sample turns, as a prompt holds them, must read back. Returns what went wrong."""
    format = model.layout.format
    if model.prompts is None:
        return "the model has no chat template"
    if model.prompts.capabilities.writes_other_calls and format.taught:
        return "the template spells calls in another way than this format does"
    try:
        call = _past_call(model)
    except RequestError as error:
        return error.message
    if "&#34;" in call:
        return "the template escapes the quotes of a call"
    evidence, can = evidence_of(model), model.prompts.capabilities
    misread = misread_samples(format, evidence)
    if not (evidence.rendered and can.arguments) or can.writes_other_calls:  # the samples are not the prompt
        tokens = [marker for marker in format.markers if marker in model.vocabulary.control]
        misread = round_trip(format, tokens, "", {"one string": call}) | misread
    faults = (
        f"the sample {name!r} does not read back: {misread[name]}"
        for name in misread
        if name not in ODD_SAMPLES
    )
    return next(faults, None)


def _past_call(model: Model) -> str:
    """A sample call as it stands in a prompt, whether the template, mistral-common or we wrote it."""
    call = ToolCall(IDS[0], NAMES[0], json.dumps(SAMPLES["one string"].calls[0]))
    result = Message("tool", "Done.", call_id=call.id)
    tokens = model.encode(Chat((Message("user", QUESTION), Message("assistant", calls=(call,)), result)))
    turn = model.vocabulary.spell(tokens).decode(errors="replace").rpartition(QUESTION)[2]
    head = model.layout.first_head.as_text.fill("name", call.name).pattern.search(turn)
    ends = [*model.layout.format.end, *(model.vocabulary.token_bytes[end].decode() for end in model.end_ids)]
    return re.split("|".join(map(re.escape, ends)), turn[head.start() if head else 0 :])[0].rstrip()
