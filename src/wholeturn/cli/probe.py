"""`wholeturn probe URL`: try an OpenAI-compatible server for the faults that break structured output."""

import argparse
import asyncio
import json
import shlex
import sys
from collections import Counter
from fnmatch import fnmatchcase

import aiohttp

from wholeturn.core.urls import api_base
from wholeturn.probe import checks
from wholeturn.probe.catalog import Probe, catalog
from wholeturn.probe.client import Json, ProbeFailure, Server
from wholeturn.probe.runner import ProbeResult, run_probes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", type=api_base, help="the server, such as http://127.0.0.1:8000")
    parser.add_argument("--model", help="the model to ask (default: the first that the server lists)")
    parser.add_argument("--api-key", type=_key, help="sent as a bearer token")
    parser.add_argument(
        "--timeout", type=_seconds, default=120.0, help="seconds before a request is a hang (default: 120)"
    )
    parser.add_argument("--strict-tools", action="store_true", help="mark every tool strict")
    parser.add_argument(
        "--extra", type=_object, default={}, metavar="JSON", help="fields to add to every request"
    )
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="run the probes that match; takes * and repeats"
    )
    parser.add_argument(
        "--risky", action="store_true", help="also run probes that can stall or crash the server"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")


def run(args: argparse.Namespace) -> int:
    """Exit status: 0 when no probe found a fault, 1 when one did, 2 when none could run."""
    try:
        return asyncio.run(_probe(args))
    except ProbeFailure as failure:
        print(f"wholeturn probe: {failure}", file=sys.stderr)
        return 2


async def _probe(args: argparse.Namespace) -> int:
    probes = _selected(args.only, args.risky)
    headers = {"authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    async with aiohttp.ClientSession(
        headers=headers, timeout=aiohttp.ClientTimeout(), trust_env=True
    ) as http:
        server = Server(http, args.url, args.timeout, strict_tools=args.strict_tools, extra=args.extra)
        server.model = args.model or await server.first_model()
        try:
            await checks.valid(server, checks.PLAIN)
        except ProbeFailure as failure:
            raise ProbeFailure(f"a plain request to {args.url} failed: {failure}") from None
        if not args.json:
            print(f"{server.model!r} at {args.url}\n\n{'PROBE':<27}{'RESULT':<9}{'SECONDS':>7}  DETAIL")
        results = []
        async for result in run_probes(server, probes):
            results.append(result)
            if not args.json:
                row = f"{result.probe.name:<27}{result.verdict:<9}{result.seconds:>7.1f}  {result.detail}"
                print(row.rstrip(), flush=True)
    commands = {
        result.probe.name: _command(args, server, result.probe) for result in results if result.faulty
    }
    if args.json:
        rows = [_row(result, commands.get(result.probe.name)) for result in results]
        print(json.dumps({"url": args.url, "model": server.model, "probes": rows}, indent=2))
    else:
        for name, command in commands.items():
            print(f"\n# {name}\n{command}")
        counts = Counter(result.verdict for result in results)
        print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return 1 if commands else 0


def _selected(patterns: list[str] | None, risky: bool) -> list[Probe]:
    allowed = [probe for probe in catalog() if risky or not probe.risky]
    for pattern in patterns or ():
        if not any(fnmatchcase(probe.name, pattern) for probe in allowed):
            hint = "" if risky else " Risky ones need --risky."
            raise ProbeFailure(
                f"no probe matches {pattern!r}.{hint} There are: {', '.join(p.name for p in allowed)}"
            )
    return [probe for probe in allowed if any(fnmatchcase(probe.name, each) for each in patterns or "*")]


def _command(args: argparse.Namespace, server: Server, probe: Probe) -> str:
    """A command that shows the fault again: `curl`, where one small request is enough."""
    if not probe.risky and probe.check is not checks.same_streamed:
        return server.curl(probe.request)
    words = ["wholeturn", "probe", args.url, f"--model={server.model}", f"--timeout={args.timeout:g}"]
    words += ["--strict-tools"] if args.strict_tools else []
    words += ["--extra", json.dumps(args.extra)] if args.extra else []
    # A server may choose its backend at the first constrained request, so the order matters.
    words += ["--risky", "--only", "tool-required"] if probe.risky else []
    return shlex.join([*words, "--only", probe.name]) + (' --api-key "$API_KEY"' if args.api_key else "")


def _row(result: ProbeResult, command: str | None) -> Json:
    return {
        "name": result.probe.name,
        "result": result.verdict,
        "detail": result.detail,
        "seconds": round(result.seconds, 2),
        "command": command,
    }


def _key(text: str) -> str:
    key = text.strip()
    if not (key.isascii() and key.isprintable()):
        raise argparse.ArgumentTypeError("should be printable ASCII")
    return key


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("should be a positive number of seconds")


def _object(text: str) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("should be a JSON object")
    return value
