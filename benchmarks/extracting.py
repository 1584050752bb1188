"""`wholeturn extract` on many rows, killed on the way: is every row there once, and is memory flat?
And from one workbook to another: does the time grow only as the rows do?

python -m benchmarks.extracting [kills | workbooks]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.scripted_server import parrot_service
from tests.api.fake import FakeService
from tests.extract.files import workbook
from tests.support.server import serving
from wholeturn.core.events import Finished, TextDelta

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def extract(url: str, rows: int, kills: int) -> int:
    """The peak memory of any of the runs, in KiB."""
    with tempfile.TemporaryDirectory() as name:
        folder, peak_kib = Path(name), 0
        (folder / "schema.json").write_text(json.dumps(SCHEMA))
        texts = ({"id": n, "text": "padding " * 60 + f'say:{{"n": {n}}}'} for n in range(rows))
        (folder / "in.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))
        (output := folder / "out.jsonl").touch()
        words = [
            "extract",
            folder / "in.jsonl",
            "--schema",
            folder / "schema.json",
            "--server",
            url,
            "-o",
            output,
        ]
        for run in range(1, kills + 2):
            process = subprocess.Popen([sys.executable, "-m", "wholeturn", *words], stderr=subprocess.DEVNULL)
            while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                # Not the usage that `wait4` gives, which counts the pages of this larger process at the fork.
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak_kib = max([peak_kib, *map(int, status.partition("VmHWM:")[2].split()[:1])])
                if run <= kills and output.read_bytes().count(b"\n") > rows * run // (kills + 1):
                    process.kill()
                time.sleep(0.1)
            assert process.wait() == (-9 if run <= kills else 0)
        results = [json.loads(line) for line in output.read_text().splitlines()]
    right = sum(row["id"] == n and row["value"] == {"n": n} for n, row in enumerate(results))
    print(f"{rows} inputs, {kills} kills: {len(results)} rows, {right} right, {peak_kib / 1024:.1f} MiB")
    return peak_kib


def workbook_s(url: str, rows: int) -> float:
    """The command's CPU time."""
    with tempfile.TemporaryDirectory() as name:
        table = [
            [(n, "000000"), f"Customer {n}", (n / 7, "0.00"), f"Order {n} has 7 items"] for n in range(rows)
        ]
        Path(name, "in.xlsx").write_bytes(workbook([["id", "customer", "amount", "text"], *table]))
        Path(name, "schema.json").write_text(json.dumps(SCHEMA))
        words = ["extract", "in.xlsx", "--schema", "schema.json", "--server", url, "-o", "out.xlsx"]
        command = subprocess.Popen(
            [sys.executable, "-m", "wholeturn", *words], cwd=name, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(command.pid, 0)
    assert status == 0
    print(f"{rows} rows of .xlsx: {usage.ru_utime + usage.ru_stime:.1f} s of CPU")
    return usage.ru_utime + usage.ru_stime


class Forgetful(FakeService):
    """Answers at once, and keeps nothing."""

    async def submit(self, request):
        self.requests, self.replies, self.counted = [], [], []
        return await super().submit(request)


def main(parts: list[str]) -> None:
    if "kills" in parts:
        with serving(parrot_service()) as url:
            few, many = extract(url, 1_000, 0), max(extract(url, 10_000, 3), extract(url, 10_000, 0))
        print(f"Memory for 10,000 rows against 1,000: {many / few:.2f}")
    if "workbooks" in parts:
        with serving(Forgetful([TextDelta('{"n": 7}'), Finished("stop", 5)])) as url:
            few_s, many_s = workbook_s(url, 10_000), workbook_s(url, 100_000)
        print(f"Time for 100,000 rows against 10,000: {many_s / few_s:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["kills", "workbooks"])
