"""Imports run one way, and the package is light to import."""

import ast
import subprocess
import sys
from pathlib import Path

import wholeturn

ROOT = Path(wholeturn.__file__).parent
# A package may import only from earlier layers.
LAYERS = [
    {"core"},
    {"regex", "images", "conversation"},
    {"schema"},
    {"formats"},
    {"model", "constraints"},
    {"grammar"},
    {"parsing", "planning"},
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


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("wholeturn."))


def test_imports_run_one_way():
    edges = {
        (file.relative_to(ROOT).parts[0].removesuffix(".py"), imported)
        for file in ROOT.rglob("*.py")
        for imported in imported_packages(file)
    }
    assert ("service", "turn") in edges
    assert [(a, b) for a, b in edges if a != b and RANK[b] >= RANK[a]] == []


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
