"""The `wholeturn` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from wholeturn.core.errors import SetupError

_COMMANDS = {
    "serve": "serve a model",
    "extract": "fill in a schema for each row of a file, or each file of a folder",
    "check": "say whether a schema, tools, a request or a grammar can be served",
    "formats": "list the model families, or show which one a model is",
    "probe": "try any OpenAI-compatible server for hangs and invalid output",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="wholeturn", description="An LLM server whose structured output and tool calls can be relied on."
    )
    parser.add_argument("--version", action="version", version=version("wholeturn"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(argv[:1]).command

    gc.disable()  # collections are a sixth of the time that the imports take
    command = import_module(f"wholeturn.cli.{name}")  # only this one, so that the others cost nothing
    gc.enable()
    own = argparse.ArgumentParser(prog=f"wholeturn {name}", description=_COMMANDS[name], allow_abbrev=False)
    command.add_arguments(own)
    try:
        parse = getattr(command, "parse", argparse.ArgumentParser.parse_args)
        return int(command.run(parse(own, argv[1:])))
    except SetupError as error:
        print(f"wholeturn {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
