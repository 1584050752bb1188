"""What the builder asks of Ray. No cluster is started."""

import pytest
import yaml

from tests.support.vllm import ROOT
from wholeturn.assembly import choosing
from wholeturn.core.errors import SetupError

wholeturn_ray = pytest.importorskip("wholeturn.ray", exc_type=ImportError)


@pytest.fixture(autouse=True)
def vllm_is_installed(monkeypatch):
    for module in (choosing, wholeturn_ray):
        monkeypatch.setattr(module, "find_spec", lambda _: object())


def asked(**args):
    deployment = wholeturn_ray.build_app(args)._bound_deployment
    if deployment.name != "wholeturn":
        deployment = deployment.init_args[4]._bound_deployment
    return deployment.num_replicas, deployment.ray_actor_options["num_gpus"]


@pytest.mark.parametrize(
    ("args", "gpus"),
    [
        ({}, 1),
        ({"tensor_parallel_size": "4", "pipeline-parallel-size": 2}, 8),
        ({"tensor_parallel_size": 2, "data_parallel_size": 2}, 4),
        ({"engine": "local"}, 0),
        ({"engine": "local", "num_gpus": "0.5"}, 0.5),
        ({"upstream": "localhost:1"}, 0),
    ],
)
def test_a_replica_asks_for_the_gpus_that_it_needs(args, gpus):
    assert asked(model="M", replicas="3", **args) == (3, gpus)


def test_the_glm_config_asks_for_two_machines_of_eight():
    (application,) = yaml.safe_load((ROOT / "deploy/glm-5.2.yaml").read_bytes())["applications"]
    assert asked(**application["args"]) == (2, 8)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": None}, "give a model"),
        ({"replicas": 0}, "--replicas"),
        ({"ssl_keyfile": "k"}, "--ssl-keyfile"),
        ({"api_key": None}, "api-key is empty"),
        ({"api_key": 0o12345}, "in quotes"),
        ({"api_server_count": 2}, "--api-server-count"),
        ({"api_k": "k"}, "in full"),
        ({"distributed_executor_backend": "ray"}, "one machine"),
    ],
)
def test_mistakes_show_before_any_replica_starts(args, message):
    with pytest.raises(SetupError, match=message):
        asked(**{"model": "M"} | args)
