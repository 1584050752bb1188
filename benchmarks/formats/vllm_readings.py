"""Finds the model outputs in vLLM's parser tests, and has vLLM's parsers read them. It runs in vLLM's Python.

It takes a JSON list of {file, source, parser, markers} on standard input, and prints one of
{file, line, output, content, calls}. No test is run: only their strings, and the helpers that build them.
"""

import ast
import importlib
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from unittest.mock import MagicMock

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tool_parsers import ToolParserManager

FAILED = object()


def value_of(node, names):
    calls = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
    if all(
        isinstance(f, ast.Name) or getattr(f, "attr", "") in ("join", "dumps", "format", "items")
        for f in calls
    ):
        with suppress(Exception):
            return eval(compile(ast.Expression(node), "", "eval"), names)
    return FAILED


def strings_in(node, names):
    """The widest expressions that give a string. A list of pieces that are streamed gives one too."""
    match node:
        case ast.Assert() | ast.Expr(ast.Constant()):
            return
        case ast.ImportFrom(module=str(module)) if module.startswith(("vllm.parser", "vllm.tool_parsers")):
            constants = [alias for alias in node.names if alias.name.isupper()]
            names |= {c.asname or c.name: getattr(importlib.import_module(module), c.name) for c in constants}
        case ast.FunctionDef() if not (node.decorator_list or node.name.startswith("test")):
            with suppress(Exception):
                node.returns = None
                for argument in node.args.args + node.args.kwonlyargs:
                    argument.annotation = None
                exec(compile(ast.Module([node], []), "", "exec"), names)
            return
        case ast.FunctionDef():
            names = dict(names)
        case ast.Assign(targets=[ast.Name(name)]) if (value := value_of(node.value, names)) is not FAILED:
            names[name] = value
            if isinstance(value, list) and re.search("chunks|deltas|pieces", name, re.I):
                with suppress(TypeError):
                    yield node.lineno, "".join(value)
                return
            if name.lower().startswith("expected"):
                return
        case ast.expr() if not isinstance(node, ast.Name) and isinstance(value := value_of(node, names), str):
            yield node.lineno, value
            return
        case ast.JoinedStr() | ast.BinOp():
            return  # its parts are no outputs
    for child in ast.iter_child_nodes(node):
        yield from strings_in(child, names)


def tokenizer_with(markers):
    vocabulary = {marker: 1000 + n for n, marker in enumerate(markers)}
    tokenizer = MagicMock(all_special_tokens=markers, all_special_ids=list(vocabulary.values()))
    tokenizer.get_vocab.return_value = vocabulary
    return tokenizer


def reading(suite, output):
    """Empty where vLLM's parser cannot be run."""
    if not suite["parser"]:
        return {}
    request = ChatCompletionRequest(model="m", messages=[], tools=[{"function": {"name": "f"}}])
    request.tools = None
    parser = ToolParserManager.get_tool_parser(suite["parser"])(tokenizer_with(suite["markers"]))
    try:
        read = parser.extract_tool_calls(output, request)
    except Exception:
        return {"content": output, "calls": []}
    return {
        "content": read.content or "",
        "calls": [[c.function.name, c.function.arguments] for c in read.tool_calls],
    }


def main():
    found = []
    with redirect_stdout(sys.stderr):
        for suite in json.load(sys.stdin):
            outputs = {text: line for line, text in strings_in(ast.parse(suite["source"]), {"json": json})}
            for output, line in outputs.items():
                if re.search(suite["sign"], output):
                    found.append(
                        {"file": suite["file"], "line": line, "output": output} | reading(suite, output)
                    )
    print(json.dumps(found))


if __name__ == "__main__":
    main()
