"""Imports run one way, and the package is light to import."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import wholeturn

ROOT = Path(wholeturn.__file__).parent
# A package may import only from earlier layers.
LAYERS = [
    {"core"},
    {"regex", "images", "conversation"},
    {"schema"},
    {"formats", "values"},
    {"constraints"},
    {"grammar"},
    {"parsing"},
    {"model"},
    {"planning"},
    {"turn", "engines"},
    {"service"},
    {"protocol", "probe"},
    {"api"},
    {"assembly"},
    {"library", "ray"},
    {"extract"},
    {"cli", "__init__"},
    {"__main__"},
]
RANK = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}


FILES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}


def module_of(name):
    """The module that a dotted name is in, if that is one of ours."""
    while name and name not in FILES:
        name = name.rpartition(".")[0]
    return name


def imported(file, by_string):
    """A string that names a module can be imported, or run as a process."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.ImportFrom(module, names, level):
                assert level == 0, f"{file} has a relative import"
                yield from (module_of(f"{module}.{alias.name}") for alias in names)
            case ast.Import(names):
                yield from (module_of(alias.name) for alias in names)
            case ast.Constant(str(text)) if by_string and module_of(text) != "wholeturn":
                yield module_of(text)


def package_of(module):
    return module.split(".")[1] if "." in module else "__init__"


def test_imports_run_one_way_by_string_too():
    edges = {
        (package_of(module), package_of(other))
        for module, file in FILES.items()
        for other in imported(file, by_string=True)
        if "." in other
    }
    assert {("service", "turn"), ("__init__", "library")} <= edges
    assert [(a, b) for a, b in edges if a != b and RANK[b] >= RANK[a]] == []


def test_no_files_import_each_other():
    graph = {module: set(imported(file, by_string=False)) - {""} for module, file in FILES.items()}
    assert (
        "wholeturn.model.loading" in TopologicalSorter(graph).static_order()
    )  # a cycle raises, with its path


def test_the_front_end_loads_no_torch_vllm_or_ray():
    code = (
        "import sys, wholeturn, wholeturn.cli.serve, wholeturn.cli.check; wholeturn.load; print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "wholeturn.service" in loaded
    assert not {"torch", "vllm", "ray"} & set(loaded)


def test_the_library_loads_no_http_layer():
    code = "import sys, wholeturn; wholeturn.load; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "wholeturn.service" in loaded.split()
    assert not {"wholeturn.api", "fastapi", "starlette"} & set(loaded.split())
