"""`wholeturn extract`: one record for each row of a file, or each file of a folder."""

import argparse
import hashlib
import json
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter

from wholeturn.assembly import assemble
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.settings import read_settings
from wholeturn.cli.documents import as_request, read_document
from wholeturn.core import logs
from wholeturn.core.errors import RequestError, SetupError, WholeturnError
from wholeturn.core.limits import Limits
from wholeturn.core.urls import api_base
from wholeturn.extract.inputs import Inputs
from wholeturn.extract.remote import RemoteBackend
from wholeturn.extract.results import job_file, results_in
from wholeturn.extract.rows import CsvRows, JsonRows, RowFormat
from wholeturn.extract.running import InputSummary, extract, summarise
from wholeturn.library import LLM
from wholeturn.library.question import Options, Question
from wholeturn.planning.check import examine
from wholeturn.protocol import chat
from wholeturn.schema.walk import target

_AGAIN = "Run the same command again to go on."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without --server, the flags of `wholeturn serve` work too."
    add = parser.add_argument
    add("input", type=Path, help="a .jsonl, .csv or .tsv file, or a folder of texts or images")
    add(
        "--schema",
        required=True,
        help="a JSON Schema's file, or a Pydantic class as module:Name or file.py:Name",
    )
    add(
        "--output",
        "-o",
        required=True,
        type=Path,
        help="a .jsonl or .csv file; one that was begun is finished",
    )
    add("--model", help="the model to load; with --server, which of its models to use")
    add("--server", metavar="URL", type=api_base, help="a running wholeturn server")
    add(
        "--api-key", default=os.environ.get("VLLM_API_KEY"), help="the server's key; by default $VLLM_API_KEY"
    )
    add("--concurrency", type=int, default=16, help="how many requests the server gets at once (default: 16)")
    add(
        "--column",
        action="append",
        default=[],
        help="a column to read; repeat it for more (default: text, or all)",
    )
    add("--id-column", help="the column that names a row (default: id, or the row's number)")
    add("--encoding", help="the input's, such as cp1252 (default: UTF-8)")
    add("--instruction", default="Extract the data.", help="goes with each input (default: %(default)s)")
    add("--system", help="a system prompt")
    add("--max-tokens", type=int, help="the budget of each answer")
    add("--temperature", type=float, default=0.0, help="(default: 0)")
    add(
        "--retries", type=int, default=2, help="times to ask again if a Pydantic validator fails (default: 2)"
    )
    add(
        "--confidence",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="give each field's probability",
    )


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    args, for_serve = parser.parse_known_args(words)
    if not (args.model or args.server):
        parser.error("give --model or --server")
    if args.server and for_serve:
        parser.error(f"unrecognized arguments: {' '.join(for_serve)}")
    if args.concurrency < 1:
        parser.error("--concurrency must be at least 1")
    if args.output.suffix.lower() not in (".jsonl", ".ndjson", ".csv"):
        parser.error("--output must end in .jsonl or .csv")
    args.settings = None if args.server else read_settings(from_command_line([args.model, *for_serve]))
    return args


def run(args: argparse.Namespace) -> int:
    """0 if every row has a value, 1 if some have an error, 2 if rows are still missing."""
    logs.configure("warning")
    output, schema = _schema(args.schema, args.settings.limits if args.settings else None)
    ours = {args.output.resolve(), job_file(args.output).resolve(), Path(args.schema).resolve()}
    inputs = Inputs(args.input, args.column, args.id_column, args.encoding, ours)
    seen = _summarised(inputs)
    rows: RowFormat = CsvRows(_keys(output)) if args.output.suffix.lower() == ".csv" else JsonRows()
    options = Options(
        system=args.system,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        retries=args.retries,
        confidence=args.confidence,
        on_limit="report",  # a row has a value or an error, whatever the server's default
    )

    try:
        with ExitStack() as stack:
            llm, model = None, args.model
            if args.server:
                remote = RemoteBackend(args.server, args.api_key, model, args.concurrency)
                llm, model = stack.enter_context(LLM(remote)), remote.model
            job = {
                "input": seen.digest,
                "schema": _digest(schema),
                "prompt": _digest([args.system, args.instruction]),
                "model": model,
            }
            items = iter(inputs)
            results = stack.enter_context(results_in(args.output, rows, job, items))
            if results.count < seen.count:
                llm = llm or stack.enter_context(LLM(assemble(args.settings)))
                extract(llm, items, seen.count, args.instruction, output, options, results)
    except (WholeturnError, OSError) as error:
        raise SetupError(
            f"stopped: {str(error).rstrip('.')}. Once that is put right, {_AGAIN.lower()}"
        ) from error
    except KeyboardInterrupt:
        print(f"Interrupted. {_AGAIN}", file=sys.stderr)
        raise
    print(f"{args.output}: {results.count:,} rows, {results.failed:,} of them with an error", file=sys.stderr)
    return int(results.failed > 0)


def _summarised(inputs: Inputs) -> InputSummary:
    seen = summarise(inputs)
    for note in inputs.notes:
        print(note, file=sys.stderr)
    if seen.broken == seen.count:
        reason = f"cannot be read. {seen.first_error}" if seen.count else "holds no inputs"
        raise SetupError(f"{inputs.path} {reason}")
    if seen.broken:
        print(
            f"Warning: {seen.broken:,} of {seen.count:,} inputs cannot be read, and each gets an error. "
            f"The first: {seen.first_error}",
            file=sys.stderr,
        )
    return seen


def _schema(name: str, limits: Limits | None) -> tuple[object, dict[str, Any]]:
    """What the library takes as `output`, and its JSON Schema. A server judges that by its own limits."""
    try:
        output = _imported(name) if ":" in name and not Path(name).exists() else _filed(name)
        constraint = Question(output, {}).constraint or {}
        if not isinstance(schema := constraint.get("json"), dict):
            raise RequestError("It is not a JSON Schema or a type")
        if limits and (
            error := examine(chat.decode(as_request({"schema": schema}), name), limits).parts[0].error
        ):
            raise RequestError(error)
    except (RequestError, TypeError) as error:
        raise SetupError(f"--schema {name}: {error}") from error
    return output, schema


def _keys(output: Any) -> list[str]:
    """Those of a value as it is written out. For a class, the model may write others."""
    schema = output if isinstance(output, dict) else TypeAdapter(output).json_schema(mode="serialization")
    root = target(schema, schema.get("$ref"))  # as a recursive class has
    return list((root if isinstance(root, dict) else schema).get("properties") or ())


def _filed(name: str) -> object:
    constraint = chat.decode(as_request(read_document(name)), name).constraint
    return constraint.source if constraint and constraint.kind == "json" else None


def _imported(name: str) -> object:
    place, _, attribute = name.rpartition(":")
    try:
        if not place.endswith(".py"):
            sys.path.insert(0, os.getcwd())  # as `python -m` would
            return pkgutil.resolve_name(name)
        sys.path.insert(0, str(Path(place).absolute().parent))
        # Pydantic looks a class's module up by name, to resolve its annotations.
        module = sys.modules["wholeturn_schema"] = ModuleType("wholeturn_schema")
        module.__file__ = place
        SourceFileLoader(module.__name__, place).exec_module(module)
        return getattr(module, attribute)
    except Exception as error:  # the user's own code runs here
        raise RequestError(f"It cannot be imported: {type(error).__name__}: {error}") from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
