"""CI fails on a skip whose program should be there, and on no other."""

import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

def test_a_package():
    pytest.importorskip("no_such_package")

def test_outside_data():
    pytest.skip("../shared is not here")
"""


def test_only_what_was_set_up_is_required(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('no_such_package')")

    def summary(*flags):
        words = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", "-c", "/dev/null", "-q", *flags]
        words += [
            "--disable-plugin-autoload",
            "--continue-on-collection-errors",
            "--rootdir",
            tmp_path,
            tmp_path,
        ]
        done = subprocess.run(words, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        return done.stdout.splitlines()[-1].partition(" in ")[0]

    assert summary() == "3 skipped"
    assert summary("--require-setup") == "1 failed, 1 skipped, 1 error"
