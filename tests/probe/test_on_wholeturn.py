"""Our own server, with the real model, passes a probe of each kind."""

import argparse
import json

from wholeturn.cli import probe

SAMPLE = [
    "cut-json",
    "keyword-uniqueItems",
    "fact-number",
    "schema-impossible",
    "tool-named",
    "stream-json",
    "lark-after-tools",
]


def test_wholeturn_passes(server_url, capsys):
    parser = argparse.ArgumentParser()
    probe.add_arguments(parser)
    probe.run(parser.parse_args([server_url, "--json", "--risky", *(f"--only={name}" for name in SAMPLE)]))
    rows = json.loads(capsys.readouterr().out)["probes"]
    assert {row["name"]: (row["result"], row["detail"]) for row in rows} == dict.fromkeys(
        SAMPLE, ("pass", "")
    )
