"""The official vLLM in its own interpreter, with the rig in tests/rig, and models for it to serve."""

import json
import os
from pathlib import Path

import pytest

from tests.support.chats import function, json_format
from tests.support.models import mistral_folder, stand_in_folder
from tests.support.scripted import Script, tokens_of

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("WHOLETURN_VLLM_PYTHON", str(ROOT / ".venv-vllm/bin/python"))
needs_vllm = pytest.mark.skipif(not Path(PYTHON).exists(), reason="run scripts/setup-vllm first")

# With VLLM_HOST_IP set, vLLM does not look for its address by opening a socket to the outside.
REAL_WEIGHTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONDONTWRITEBYTECODE": "",  # the set-up compiles nothing, so the first start must
}
SCRIPTED = REAL_WEIGHTS | {"RIG_SCRIPTED": "async"}
CPU_FLAGS = ("--dtype", "float32", "--enforce-eager")
DRAFTS = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}'
SCRIPTED_FLAGS = (*CPU_FLAGS, "--max-num-batched-tokens", "65536", "--speculative-config", DRAFTS)
CONTEXT_TOKENS = 8192
LOOP_ENDS_WITHIN = 1300  # tokens: by default, repeated words count as a loop after 1,024

_GLM_ROLES = ("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_REAL_GLM_TEMPLATE = ROOT.parent / "shared/formats/templates/glm-5.2.jinja"


def glm_folder(folder, context_tokens=CONTEXT_TOKENS):
    """A stand-in for GLM-5.2, with its real template where that is at hand, and ours otherwise."""
    template = (
        _REAL_GLM_TEMPLATE if _REAL_GLM_TEMPLATE.exists() else Path(__file__).with_name("glm_like.jinja")
    )
    stand_in_folder(folder, "glm47", template.read_text(encoding="utf-8"), _GLM_ROLES)
    return _as_llama(folder, json.loads((folder / "config.json").read_bytes())["vocab_size"], context_tokens)


def tekken_folder(folder):
    return _as_llama(mistral_folder(folder, 13), 131072)


def _as_llama(folder, vocab_size, context_tokens=CONTEXT_TOKENS):
    """vLLM wants an architecture that it knows, though the scripted worker builds none."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "max_position_embeddings": context_tokens,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def open_turns(model, count=24, **more):
    """The fields of so many chats for the GLM stand-in: records, calls and text, streamed and whole."""
    for number in range(count):
        text, string = " ".join(map(str, range(1000 + number, 1030 + number))), {"type": "string"}
        said, fields = [
            (json.dumps({"text": text}), {"response_format": json_format(text=string)}),
            (
                f"<tool_call>say<arg_key>text</arg_key><arg_value>{text}</arg_value></tool_call>",
                {"tools": [function("say", text=string)]},
            ),
            (text, {}),
        ][number % 3]
        yield fields | {
            "messages": [{"role": "user", "content": f"Turn {number}"}],
            "stream": number % 2 == 0,
            "vllm_xargs": xargs(model, Script(f"Let me see.</think>{said}"), **more),
        }


def xargs(model, script, **more):
    """The `vllm_xargs` that make the scripted worker follow a `Script`."""

    def spelled(script):
        tokens = {"tokens": tokens_of(model, script.text), "loop": tokens_of(model, script.loop)}
        then = script.then and spelled(script.then)
        return tokens | {"fault": script.fault, "at": script.at, "then": then} | more

    return {"script": json.dumps(spelled(script))}
