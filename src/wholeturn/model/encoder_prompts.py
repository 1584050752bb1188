"""The instructions that a model was trained on, for a model that ships a Python encoder and no template.

Our templates hold the markup. The maker's sentences are read from the maker's encoder, which is parsed
and never run.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

# How each passage begins.
_OPENINGS = {
    "tools": re.compile(r"#+ Tools\n(?s:.*)\{(tool_schemas|value)\}"),
    "high_effort": re.compile("Reasoning Effort: Absolute"),
    "max_effort": re.compile("Reasoning Effort: Beyond"),
    "effort": re.compile(r"Reasoning Effort: \{budget\}|`thinking_effort` (?s:.*)\{value\}"),
}
# The blanks that our templates fill.
_KNOWN_FIELD = re.compile(
    r"\{(value|budget|tool_schemas|dsml_token|thinking_(start|end)_token|tc_block_name|tool_\w+_tag_name)\}"
)


def encoder_files(mode: str, folder: Path) -> list[Path]:
    """vLLM's copy of the encoder if vLLM is installed, then the model's own."""
    vllm = find_spec("vllm")
    packages = (vllm and vllm.submodule_search_locations) or ()
    copies = [Path(package, "tokenizers", f"{mode}_encoding.py") for package in packages]
    own = sorted((*folder.glob("encoding*.py"), *folder.glob("encoding/encoding*.py")))
    return [file for file in (*copies, *own) if file.is_file()]


def trained_wording(files: Iterable[Path]) -> dict[str, str]:
    """The passages that these encoders hold, as format strings."""
    texts = [text for file in files for text in _strings_in(file)]
    usable = [text for text in texts if not re.search("[{}]", _KNOWN_FIELD.sub("", text))]
    found = {name: next(filter(opening.match, usable), "") for name, opening in _OPENINGS.items()}
    return {name: text for name, text in found.items() if text}


def _strings_in(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # written for a later Python, perhaps
        return
    for node in ast.walk(tree):
        match node:
            case ast.Constant(value=str(text)):
                yield text
            case ast.JoinedStr(values=parts) if sum(isinstance(p, ast.FormattedValue) for p in parts) == 1:
                yield "".join(str(p.value) if isinstance(p, ast.Constant) else "{value}" for p in parts)
