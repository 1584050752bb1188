"""For tests only: lets the official SGLang wheel run on a CPU, with none of its compiled kernels."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch

# PyPI's torchvision is built for CUDA, so its operators do not load, and it fails to describe these two.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float limit) -> Tensor")

torch.library.define(
    "sgl_kernel::murmur_hash32_cpu", "(Tensor seeds, Tensor positions, Tensor ids) -> Tensor"
)


@torch.library.impl("sgl_kernel::murmur_hash32_cpu", "cpu")
def _random_bits(seeds, positions, ids):
    """Seeded sampling needs only numbers that are uniform, and that each seed and position repeats."""
    rows = []
    for key in zip(seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash(key))
        rows.append(torch.randint(2**32, ids.shape, generator=generator))
    return torch.stack(rows)


class AbsentKernels(ModuleType):
    """Has every name, so that SGLang's imports pass. Calling one fails."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} needs SGLang's compiled kernels")

        return absent


class KernelFinder(MetaPathFinder, Loader):
    def find_spec(self, name, path=None, target=None):
        is_kernel = name.partition(".")[0] == "sgl_kernel"
        has_fallback = name == "sgl_kernel.scalar_type"
        return ModuleSpec(name, self, is_package=True) if is_kernel and not has_fallback else None

    def create_module(self, spec):
        return AbsentKernels(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(KernelFinder())
