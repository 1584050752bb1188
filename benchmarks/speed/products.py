"""What each back end for matrix products gains over plain torch, in steps of a real model on one thread.

OMP_NUM_THREADS=1 python -m benchmarks.speed.products
"""

import time
from contextlib import nullcontext
from unittest.mock import patch

from tests.support.models import SMOLLM2
from wholeturn.core.source import ModelSource
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.local.models import linears
from wholeturn.engines.local.models.load import load_network
from wholeturn.engines.local.network import Readout, Span

TORCH = {"model_impl": "transformers"}
WITHOUT_ONEDNN = patch.object(linears, "pack_for_onednn", lambda model: None)
WITHOUT_INTEGERS = patch.object(linears, "_fast_if_right", lambda fast, plain, weight: plain)
BACK_ENDS = [
    *(
        (f"our kernels, {bits or 'bfloat16'}", {"quantization": bits}, None)
        for bits in (None, "int8", "int4")
    ),
    ("oneDNN, float32", TORCH | {"dtype": "float32"}, None),
    *(
        (f"plain torch, {dtype}", TORCH | {"dtype": dtype}, WITHOUT_ONEDNN)
        for dtype in ("float32", "bfloat16")
    ),
    *((f"torch's kernel, {bits}", TORCH | {"quantization": bits}, None) for bits in ("int8", "int4")),
    *(
        (f"plain torch, {bits}", TORCH | {"quantization": bits}, WITHOUT_INTEGERS)
        for bits in ("int8", "int4")
    ),
]


def step_ms(network, tokens):
    span, times = Span(0, range(1000, 1000 + tokens), 0, range(16), [Readout(tokens - 1)]), []
    for _ in range(4):
        started_s = time.process_time()
        network.forward([span])
        times.append(time.process_time() - started_s)
    return 1000 * min(times)


def main():
    for name, options, switched_off in BACK_ENDS:
        with switched_off or nullcontext():
            network, _, _ = load_network(ModelSource(SMOLLM2), LocalOptions(max_model_len=512, **options))
        print(
            f"{name}:", ", ".join(f"{n} tokens {step_ms(network, n):.0f} ms" for n in (1, 8, 128)), flush=True
        )


if __name__ == "__main__":
    main()
