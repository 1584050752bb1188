"""The plain-text workload through transformers' `generate`. Prints its tokens a second in each precision."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.speed.servers import THREADS
from benchmarks.speed.workloads import plain


def tokens_per_s(name, dtype, count=3):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
    )

    def generate(seed):
        (request,) = plain(seed)
        inputs = tokenizer.apply_chat_template(
            request["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=request["max_tokens"], do_sample=False)
        return output.shape[1] - inputs["input_ids"].shape[1]

    generate(-1)
    started_s = time.perf_counter()
    return round(sum(map(generate, range(count))) / (time.perf_counter() - started_s), 1)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    print(json.dumps({dtype: tokens_per_s(sys.argv[1], dtype) for dtype in ("bfloat16", "float32")}))
