import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.echo import SCHEMA, echo_service
from tests.support.server import serving

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_needs_no_torch_and_runs_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed := tmp_path / "installed")

    def files(folder):
        return {file.relative_to(folder) for file in folder.rglob("*.*") if "__pycache__" not in file.parts}

    assert files(installed / "wholeturn") == files(ROOT / "src/wholeturn")
    metadata = next(installed.glob("*.dist-info/METADATA")).read_text(encoding="utf-8").splitlines()
    assert all("extra ==" in line for line in metadata if line.startswith("Requires-Dist: torch"))
    code = "import wholeturn.cli as cli; print(cli.__file__); cli.main(['formats'])"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(installed)) and "glm47" in output

    code = "from wholeturn.api import page; print(*(route.path for route in page.routes()))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert {"/page/", "/page/main.js", "/page/examples.json"} <= set(output.split())

    (tmp_path / "in.csv").write_text("text\nhello\n")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    with serving(echo_service()) as url:
        words = ["extract", "in.csv", "--schema", "schema.json", "--server", url, "-o", "out.jsonl"]
        subprocess.run([sys.executable, "-m", "wholeturn", *words], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "out.jsonl").read_text())["value"]["said"] == "hello"
