"""A real llama-server, and a GGUF file for it, made from SmolLM2's weights."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.models import SMOLLM2

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv-llama/bin")])
PROGRAM = shutil.which("llama-server", path=PATH)
needs_llama = pytest.mark.skipif(PROGRAM is None, reason="run scripts/setup-llama, or install llama.cpp")


def write_gguf(file, metadata, tensors=()):
    """`metadata` maps GGUF's keys to plain values, and `tensors` yields names with arrays."""
    import gguf

    writer = gguf.GGUFWriter(file, "llama")
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in metadata.items():
        (adders | {str: writer.add_string, list: writer.add_array})[type(value)](key, value)
    for name, array in tensors:
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def smollm2_metadata():
    from huggingface_hub import hf_hub_download

    tokenizer, options, config = (
        json.loads(Path(hf_hub_download(SMOLLM2, f"{name}.json")).read_bytes())
        for name in ("tokenizer", "tokenizer_config", "config")
    )
    ids, control = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    return {
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [3 if token in control else 1 for token in range(len(ids))],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": options["chat_template"],
    }


def smollm2_gguf():
    """At four bits. It is kept beside the hub's cache."""
    import gguf
    from huggingface_hub import cached_assets_path, hf_hub_download

    folder = cached_assets_path("wholeturn", "tests")
    if (file := folder / "SmolLM2-135M-Instruct-Q4_0.gguf").exists():
        return file
    from safetensors.torch import load_file

    metadata = smollm2_metadata()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, metadata["llama.block_count"])
    heads = {"q_proj": "llama.attention.head_count", "k_proj": "llama.attention.head_count_kv"}

    def tensors():
        for name, tensor in load_file(hf_hub_download(SMOLLM2, "model.safetensors")).items():
            if count := metadata.get(heads.get(name.split(".")[-2])):  # it rotates neighbours, not halves
                tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            array = (tensor.half() if tensor.dim() > 1 else tensor.float()).numpy()
            yield names.get_name(name, try_suffixes=[".weight"]), array

    wide = write_gguf(folder / f"{os.getpid()}.f16", metadata, tensors())
    narrow = wide.with_suffix(".q4")
    quantize = Path(PROGRAM).with_name("llama-quantize")
    subprocess.run([quantize, wide, narrow, "Q4_0"], check=True, capture_output=True)
    wide.unlink()
    return narrow.rename(file)
