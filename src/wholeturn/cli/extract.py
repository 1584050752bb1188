"""`wholeturn extract`: one record for each row of a file, or each file of a folder."""

import argparse
import os
import pkgutil
import sqlite3
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter
from tqdm import tqdm

from wholeturn.assembly import assemble
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.settings import read_settings
from wholeturn.cli.documents import as_request, read_document
from wholeturn.core import logs
from wholeturn.core.errors import RequestError, SetupError, WholeturnError
from wholeturn.core.limits import Limits
from wholeturn.core.urls import api_base
from wholeturn.extract.documents import needs_extra
from wholeturn.extract.inputs import Inputs
from wholeturn.extract.layout import TableOptions
from wholeturn.extract.reader import DocumentReader
from wholeturn.extract.remote import RemoteBackend
from wholeturn.extract.results import SUFFIXES, Results, Task, own_files, results_in
from wholeturn.extract.rows import Outcome
from wholeturn.extract.running import Survey, outcomes, survey
from wholeturn.library import LLM, Result
from wholeturn.library.prompts import Prompt
from wholeturn.library.question import Options, Question
from wholeturn.planning.check import examine
from wholeturn.protocol import chat
from wholeturn.schema.walk import target

_AGAIN = "Run the same command again to go on."
_MOST_NOTES = 10  # of those about the input, and of warnings
_LOGGED_EVERY_S = 10.0
# How the summary names the common errors.
_KINDS = {
    "answer_cut": "cut",
    "answer_filled": "filled in",
    "value_conflict": "declined",
    "bad_input": "unreadable",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without --server, the flags of `wholeturn serve` work too."
    add = parser.add_argument
    add(
        "input",
        type=Path,
        help="a table (CSV, .xlsx, JSON, JSON Lines, Parquet), a document, or a folder of them",
    )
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
        help="a .jsonl, .csv or .xlsx file; if it exists, only its missing and failed rows are done",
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
        help="a column to read; repeat it for more (default: all but the id)",
    )
    add("--id-column", help="the column that names a row (default: id, or the row's number)")
    add("--sheet", help="the workbook's sheet to read (default: the one that holds a table)")
    add("--header-line", type=int, metavar="N", help="the line or row that is a table's header; 0 for none")
    for name, meaning in (
        ("--skip-line", "is no record"),
        ("--keep-line", "is a record, whatever it looks like"),
    ):
        add(name, type=int, action="append", default=[], metavar="N", help=f"a line or row that {meaning}")
    add("--encoding", help="the encoding of input that is not UTF-8, such as cp1252")
    add("--instruction", default="Extract the data.", help="goes with each input (default: %(default)s)")
    add("--system", help="a system prompt")
    add("--max-tokens", type=int, help="the budget of each answer")
    add(
        "--on-conflict",
        choices=("error", "force"),
        default="error",
        help="for a fact that the schema cannot hold: an error, or any valid value (default: error)",
    )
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
    if args.output.suffix.lower() not in SUFFIXES:
        parser.error("--output must end in .jsonl, .csv or .xlsx")
    if args.output.resolve() == args.input.resolve():
        parser.error("--output must not be the input")
    args.settings = None if args.server else read_settings(from_command_line([args.model, *for_serve]))
    return args


def run(args: argparse.Namespace) -> int:
    """0 if every row has a value, 1 if some have an error, 2 if rows are still missing."""
    logs.configure("warning")
    output, schema = _schema(args.schema, args.settings.limits if args.settings else None)
    table = TableOptions(header_line=args.header_line, skip_lines=args.skip_line, keep_lines=args.keep_line)
    ours = {*own_files(args.output), Path(args.schema).resolve()}
    inputs = Inputs(args.input, args.column, args.id_column, args.encoding, ours, args.sheet, table)
    seen = _surveyed(inputs)
    try:
        errors = _extract(args, inputs, seen, output, schema)
    except (WholeturnError, OSError, sqlite3.Error) as error:
        raise SetupError(
            f"stopped: {str(error).rstrip('.')}. Once that is put right, {_AGAIN.lower()}"
        ) from error
    except ImportError as error:
        raise SetupError(f"{args.output} {needs_extra(error)}") from error
    except KeyboardInterrupt:
        print(f"Interrupted. {_AGAIN}", file=sys.stderr)
        raise
    print(_summary(args.output, len(seen.digests), errors), file=sys.stderr)
    return int(bool(errors))


def _extract(
    args: argparse.Namespace, inputs: Inputs, seen: Survey, output: object, schema: dict[str, Any]
) -> Counter[str]:
    """Bring the output up to date, and count its errors by code."""
    options = Options(
        system=args.system,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        retries=args.retries,
        confidence=args.confidence,
        # Whatever the server's defaults are, a row has a true value or an error.
        on_limit="report",
        on_conflict=args.on_conflict,
    )
    with ExitStack() as stack:
        server, model = None, args.model
        if args.server:
            remote = RemoteBackend(args.server, args.api_key, model, args.concurrency)
            server, model = stack.enter_context(LLM(remote)), remote.model

        def ask(prompts: Iterable[Prompt]) -> Iterator[Result[Any]]:
            llm = server or stack.enter_context(LLM(assemble(args.settings)))
            return llm.map(prompts, output=output, **options)

        task = Task(schema, _keys(output), [args.system, args.instruction], model)
        results = stack.enter_context(results_in(args.output, task, inputs, seen.digests))
        if results is None:
            return Counter()
        reader = stack.enter_context(closing(DocumentReader(args.encoding)))
        items = (item.loaded(reader) for item, done in zip(inputs, results.done, strict=False) if not done)
        with closing(_shown(outcomes(items, args.instruction, ask), results)) as shown:
            results.fill(shown)
        return results.errors


def _surveyed(inputs: Inputs) -> Survey:
    seen = survey(inputs)
    notes, count = list(inputs.table.notes), len(seen.digests)
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"There are {len(notes) - _MOST_NOTES:,} more such notes."]
    for note in notes:
        print(note, file=sys.stderr)
    if seen.broken == count:
        reason = f"cannot be read. {seen.first_error}" if count else "holds no inputs"
        raise SetupError(f"{inputs.path} {reason}")
    if seen.broken:
        print(
            f"Warning: {seen.broken:,} of {count:,} inputs cannot be read, and each gets an error. "
            f"The first: {seen.first_error}",
            file=sys.stderr,
        )
    return seen


def _shown(found: Iterable[Outcome], results: Results) -> Generator[Outcome, None, None]:
    """The same outcomes, with a progress bar, and the first warning and error of each kind."""
    said: set[str] = set()
    pause_s = 0.1 if sys.stderr.isatty() else _LOGGED_EVERY_S
    with tqdm(initial=sum(results.done), total=len(results.done), unit="row", mininterval=pause_s) as bar:
        for outcome in found:
            news = {
                warning: f"Warning, first for {outcome.id!r}: {warning}"
                for warning in outcome.result.warnings
            }
            if error := outcome.result.error:
                news[error.code] = f"Error, first of its kind for {outcome.id!r}: {error}"
            for kind, line in news.items():
                if kind not in said and len(said) < _MOST_NOTES:
                    said.add(kind)
                    bar.write(line, file=sys.stderr)
            bar.set_postfix(errors=results.errors.total() + bool(error), refresh=False)
            bar.update()
            yield outcome


def _summary(output: Path, count: int, errors: Counter[str]) -> str:
    summary = f"{output}: {count:,} rows, {errors.total():,} of them with an error"
    if not errors:
        return summary
    kinds = ", ".join(f"{number:,} {_KINDS.get(code, code)}" for code, number in errors.most_common())
    advice = (
        "Raise --max-tokens"
        if errors.keys() & {"answer_cut", "answer_filled"}
        else "Follow the errors' advice"
    )
    return f"{summary}: {kinds}. {advice}, and run the command again to redo only those rows."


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
