"""The files in deploy/ name only metrics, flags and routes that exist."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.scripted import scripted_service
from wholeturn.api import create_app
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.groups import ListenFlags
from wholeturn.assembly.settings import read_settings, take_app_flags, take_http_options
from wholeturn.assembly.values import take
from wholeturn.core import errors
from wholeturn.engines.local import metrics
from wholeturn.engines.vllm.wire import SCHEDULER_CLASS

DEPLOY = Path(__file__).parents[1] / "deploy"
PANELS = json.loads((DEPLOY / "grafana.json").read_bytes())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
ALERTS = [
    rule["expr"] for rule in yaml.safe_load((DEPLOY / "alerts.yaml").read_bytes())["groups"][0]["rules"]
]


async def test_each_metric_and_cause_exists():
    async with scripted_service() as service:
        page = await service.metrics() + metrics.render("m", 0, 0, 0.0, metrics.Counters())
    expressions = " ".join(QUERIES + ALERTS)
    named = {name.removesuffix("_bucket") for name in re.findall(r"(?:vllm|wholeturn):\w+", expressions)}
    assert len(named) > 12 and named <= set(re.findall(r"# TYPE (\S+)", page))
    codes = [kind.code for kind in vars(errors).values() if hasattr(kind, "code")]
    for cause in "|".join(re.findall(r'cause=~?"([^"]+)"', expressions)).split("|"):
        assert any(re.fullmatch(cause, code) for code in codes), cause


def test_the_pods_flags_and_probes_are_ours():
    resources = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_bytes())
    engine, front_end = (
        each["spec"]["template"]["spec"] for each in resources if each["kind"] == "Deployment"
    )
    assert f"--scheduler-cls={SCHEDULER_CLASS}" in engine["containers"][0]["args"]
    (container,) = front_end["containers"]
    entry = json.loads(re.search(r"ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text())[1])
    options = from_command_line(entry[2:] + container["args"])
    assert take(options, ListenFlags).port == container["ports"][0]["containerPort"]
    take_http_options(options, take_app_flags(options))
    limits = read_settings(options).limits
    assert limits.unready_s + limits.drain_timeout_s < front_end["terminationGracePeriodSeconds"]
    probed = {container[probe]["httpGet"]["path"] for probe in ("readinessProbe", "livenessProbe")}
    assert probed <= {route.path for route in create_app(scripted_service()).routes}


@pytest.mark.skipif(not shutil.which("promtool"), reason="install Prometheus")
def test_promtool_takes_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"q{n}", "expr": q.replace("$__rate_interval", "1m")} for n, q in enumerate(QUERIES)]
    (queries := tmp_path / "queries.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "q", "rules": rules}]})
    )
    subprocess.run(["promtool", "check", "rules", DEPLOY / "alerts.yaml", queries], check=True)
    subprocess.run(["promtool", "test", "rules", DEPLOY / "alerts.test.yaml"], check=True)
