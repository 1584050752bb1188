"""A vLLM plugin for tests, which runs the official wheel on a machine without a GPU.

By default real weights run, slowly, on `kernels`. With RIG_SCRIPTED=async or sync, the model is
`scripted.Worker`, and everything else stays real: the API server, the scheduler, drafts and masks.
"""

import os
from importlib.util import find_spec


def platform():
    """Older releases ignore VLLM_TARGET_DEVICE, and so must be told."""
    return "vllm.platforms.cpu.CpuPlatform" if find_spec("vllm._cpu_ops") is None else None


def register():
    import torch
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    if find_spec("vllm._cpu_ops"):  # without it only the scripted model runs
        from vllm import _cpu_ops

        from vllm_rig import kernels

        for name, kernel in kernels.BY_NAME.items():
            setattr(_cpu_ops, name, kernel)
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # On x86 vLLM insists on Triton; any other architecture gets a runner that does without.
    CpuPlatform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    if scheduling := os.environ.get("RIG_SCRIPTED"):
        _use_scripted_worker(CpuPlatform, scheduling == "async")


def _use_scripted_worker(platform, asynchronous):
    from vllm.config import VllmConfig

    check = platform.check_and_update_config

    def update(_, config):
        check(config)
        config.scheduler_config.async_scheduling = asynchronous
        config.parallel_config.worker_cls = "vllm_rig.scripted.Worker"
        config.parallel_config.distributed_executor_backend = "uni"  # one worker plays every rank
        config.cache_config.enable_prefix_caching = False

    platform.check_and_update_config = classmethod(update)
    VllmConfig._validate_model_runner = lambda _: None  # it refuses drafts on a CPU
    post_init = VllmConfig.__post_init__

    def post_init_again(config):  # 0.24 checks a second time that n-gram drafts are not asynchronous
        config.scheduler_config.async_scheduling = False
        post_init(config)

    if find_spec("vllm._cpu_ops") is None:
        VllmConfig.__post_init__ = post_init_again
