"""The manual's examples run, and its tables match the code."""

import dataclasses
import doctest
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import stand_in_folder
from tests.support.turns import plan_for, say, tool
from wholeturn.assembly import choosing
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.groups import ListenFlags
from wholeturn.assembly.settings import read_settings, take_app_flags, take_http_options
from wholeturn.assembly.values import take
from wholeturn.core.limits import MIB, Limits
from wholeturn.core.source import ModelSource
from wholeturn.formats.catalog import families
from wholeturn.model.loading import load_model

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)).removeprefix("docs/"): page
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
}


def read(name):
    return PAGES[name].read_text(encoding="utf-8")


def with_reference(name):
    """A guide and its reference, whose examples may build on the guide's."""
    return read(name) + (read(f"reference/{name}") if f"reference/{name}" in PAGES else "")


def examples(name, language):
    text = "" if name.startswith("reference/") else with_reference(name)
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name, "python")])
def test_the_python_examples_run_as_pasted(name, server_url, capsys):
    code = "\n".join(examples(name, "python")).replace("http://127.0.0.1:8000", server_url)
    exec(compile(code, name, "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name, "console")])
def test_the_console_examples_print_what_is_shown(name, server_url, tmp_path):
    """`cat` of a file that is not there yet stands for writing it. Three dots stand for any text."""
    steps = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", "".join(examples(name, "console")))
    assert steps
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for command, shown in steps:
        if command.startswith("cat ") and not (file := tmp_path / command.removeprefix("cat ")).exists():
            file.write_text(shown, encoding="utf-8")
            continue
        printed = subprocess.check_output(
            ["sh", "-c", command.replace("http://127.0.0.1:8000", server_url)],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert doctest.OutputChecker().check_output(shown.strip(), printed.strip(), doctest.ELLIPSIS), printed


def shell_examples(start):
    scripts = "".join(script for name in PAGES for script in examples(name, "sh")).replace("\\\n", " ")
    found = re.findall(rf"(?m)^(?:\w+=\S+ )*{start} ((?:'[^']*'|[^'\n])*)", scripts)
    assert found
    return found


@pytest.mark.parametrize("words", shell_examples("curl"))
def test_the_curl_examples_are_answered(words, server_url):
    words = shlex.split(words.replace("http://127.0.0.1:8000", server_url))
    assert json.loads(subprocess.check_output(["curl", "--silent", "--fail", *words]))


@pytest.mark.parametrize("words", shell_examples("wholeturn serve"))
def test_the_flags_of_the_serve_examples_are_taken(words, tmp_path, monkeypatch):
    """Most name a model or a machine that is not here, so they stop short of starting."""
    monkeypatch.setattr(choosing, "_vllm_can_run", lambda: True)
    monkeypatch.setattr(choosing, "find_spec", lambda name: True)
    monkeypatch.setattr(choosing.shutil, "which", lambda name: name)
    options = from_command_line(shlex.split(words.replace("/srv/scans", str(tmp_path)), comments=True))
    take(options, ListenFlags)
    take_http_options(options, take_app_flags(options))
    assert read_settings(options).source.model in words.split()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", read(name))
    ):
        file = PAGES[name].parent / target if target else PAGES[name]
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_every_limit_and_family_is_in_its_table():
    for limit in dataclasses.fields(Limits):
        default = f"{limit.default // MIB} MiB" if limit.name.endswith("bytes") else f"{limit.default:.10g}"
        row = f"| `--{limit.name.replace('_', '-')}` | {default} |"
        assert row in with_reference("operations.md").replace(",", "")
    assert all(f"`{family}`" in with_reference("models.md") for family in families())


def test_the_example_family_reads_the_example_turn(tmp_path):
    (file := tmp_path / "acme.toml").write_text(examples("models.md", "toml")[0])
    model = load_model(
        ModelSource(str(stand_in_folder(tmp_path, "generic", "{{ messages }}")), format=str(file))
    )
    turn = re.search(r"That reads `(.*)<\|done\|>`", with_reference("models.md"))[1].replace(r"\n", "\n")
    outcome = say(plan_for(model, tools=(tool("look", place={"type": "string"}),)), turn)
    assert (outcome.reasoning, outcome.text, outcome.calls) == ("Hm.", "Sure.", [("look", {"place": "Oslo"})])
