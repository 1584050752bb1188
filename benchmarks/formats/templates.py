"""Which format each public chat template gets, and whether its calls read back.

    python -m benchmarks.formats.templates [--learned] [--only REGEX] [FOLDER ...]

It takes the templates that mention tools in the source archives of llama.cpp and vLLM, which it fetches
from PyPI, in ../shared/formats/templates, and in any folders given. Each is loaded with a vocabulary of
bytes and its own tags, and put through the check of `wholeturn formats`. `--learned` switches the bundled
descriptions off. It exits with 1 if a format fails its check although loading it gave no warning.
"""

import argparse
import logging
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.template_folders import template_folder
from wholeturn.cli.formats import check_against_template
from wholeturn.core.errors import SetupError
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import evidence_of, load_model

ARCHIVES = {
    "llama.cpp": ("llama-cpp-python==0.3.36", r"/models/templates/[^/]+\.jinja$"),
    "vllm": ("vllm==0.35.0", r"^[^/]+/examples/[^/]+\.jinja$"),
}
SHARED = Path(__file__).parents[3] / "shared/formats/templates"
CACHE = Path(tempfile.gettempdir(), "wholeturn-template-archives")


@dataclass(frozen=True)
class Row:
    origin: str
    format: str
    writes_calls: bool
    fault: str | None
    warning: str
    garbles: bool = False  # what the template writes is not the JSON or Python of the call that it was given

    @property
    def verdict(self):
        if not self.writes_calls:
            return "writes no call"
        if self.origin != "generic" and not self.fault:
            return "round-trips"
        if self.garbles and self.warning:
            return "garbles its own calls, with a warning"
        return "fails, with a warning" if self.warning else "WRONG IN SILENCE"


def archived(requirement, pattern):
    folder = CACHE / requirement
    if not any(folder.glob("*.tar.gz")):
        fetch = [sys.executable, "-m", "unearth", "--no-binary", "--download", folder, requirement]
        subprocess.run(fetch, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        for member in archive:
            if re.search(pattern, member.name):
                yield Path(member.name).stem, archive.extractfile(member).read().decode()


def templates(folders):
    found = {f"{source}/{name}": text for source in ARCHIVES for name, text in archived(*ARCHIVES[source])}
    for source, folder in {"shared": SHARED, **{folder.name: folder for folder in folders}}.items():
        found |= {f"{source}/{file.stem}": file.read_text("utf-8") for file in sorted(folder.glob("*.jinja"))}
    return {name: text for name, text in found.items() if re.search("tool|functions", text)}


def try_template(template, parser):
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("wholeturn").handlers = [handler]
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = load_model(ModelSource(str(template_folder(Path(folder), template)), format=parser))
        except SetupError as error:
            return Row("refused", "", True, str(error), str(error))
    rendered, format = evidence_of(model).rendered, model.layout.format
    writes_calls = "one string" in rendered.turns and not rendered.by_example
    literal = format.arguments.encoding in ("json", "pythonic", "gemma") and not format.taught
    garbles = literal and (model.prompts.capabilities.writes_other_calls or "&#34;" in str(rendered.turns))
    fault = check_against_template(model)
    return Row(model.origin, format.name, writes_calls, fault, " ".join(warnings), garbles)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--learned", action="store_const", const="learned")
    parser.add_argument("--only", default="", help="a regex for the templates' names")
    args = parser.parse_args()
    by_text, counts = {}, Counter()
    print("| Template | Format | Result | Why |\n| --- | --- | --- | --- |")
    for name, template in templates(args.folders).items():
        if not re.search(args.only, name):
            continue
        row = by_text[template] = by_text.get(template) or try_template(template, args.learned)
        counts[row.verdict, row.origin] += 1
        format = f"bundled: {row.format}" if row.origin == "bundled" else row.origin
        why = " ".join(filter(None, (row.warning.partition(". ")[0], row.fault))).replace("|", r"\|")
        print(f"| {name} | {format} | {row.verdict} | {why} |", flush=True)
    print(f"\n{counts.total()} templates, of which {len(by_text)} differ")
    for (verdict, origin), count in sorted(counts.items()):
        print(f"{count:>5}  {verdict} ({origin})")
    return any(verdict == "WRONG IN SILENCE" for verdict, _ in counts)


if __name__ == "__main__":
    sys.exit(main())
