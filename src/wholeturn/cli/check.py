"""`wholeturn check`: say whether a schema, tools, a request or a grammar can be served, and how."""

import argparse
import io
import json
import sys
from dataclasses import asdict

from wholeturn.cli.documents import as_request, read_document
from wholeturn.core.errors import RequestError
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.planning.check import Budget, CheckReport, examine
from wholeturn.protocol import chat

_SHOWN_CHARS = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="JSON, YAML, Lark or GBNF; - is standard input"
    )
    parser.add_argument("--model", help="a hub name or a folder, to count tokens; no weights are fetched")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object for each file, a line each"
    )


def run(args: argparse.Namespace) -> int:
    budget = _budget_for(args.model) if args.model else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    refused = False
    for name in args.files:
        try:
            report = examine(chat.decode(as_request(read_document(name)), "check"), Limits(), budget)
        except RequestError as error:
            report = CheckReport(error=error.message)
        refused |= not report.servable
        print(json.dumps({"file": name} | asdict(report)) if args.json else _shown(name, report))
    return int(refused)


def _budget_for(name: str) -> Budget:
    # These load transformers, which a check with no model can do without.
    from wholeturn.model.loading import load_model
    from wholeturn.service.tasks import TaskHandler

    return TaskHandler(load_model(ModelSource(name)), Limits()).least_budget


def _shown(file: str, report: CheckReport) -> str:
    lines = [f"{file}: {'can be served' if report.servable else 'REFUSED'}"]
    if report.error:
        lines.append(f"  {report.error}")
    elif not report.parts:
        lines.append("  It has no tools and no constraint.")
    for part in report.parts:
        lines.append(f"  {part.name}")
        if part.error:
            lines.append(f"    {part.error}")
            continue
        ways = {
            "grammar": "by the grammar",
            "validator": "by the validator, with rewind",
            "nothing": "not enforced",
        }
        for entry in part.keywords:
            lines.append(
                f"    {entry.keyword} at #{entry.place}: {ways[entry.by]}{entry.note and f' ({entry.note})'}"
            )
        if part.shortest is None:
            lines.append("    shortest: none was found, so output that is cut may not be closed")
        else:
            text = part.shortest[:_SHOWN_CHARS] + "..." * (len(part.shortest) > _SHOWN_CHARS)
            plain = part.name == "schema" or part.name.startswith("tool ")
            lines.append(f"    shortest: {text if plain else json.dumps(text, ensure_ascii=False)}")
        if part.tokens is not None:
            lines.append(f"    tokens needed: {part.tokens}")
    if report.tokens and len(report.parts) > 1:
        lines.append(f"  least max_tokens for the request: {report.tokens}")
    return "\n".join(lines)
