"""Each network against plain transformers, on tiny models with random weights."""

import copy
import functools
import json
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

from wholeturn.core.errors import SetupError  # noqa: E402
from wholeturn.core.source import ModelSource  # noqa: E402
from wholeturn.engines.local import LocalOptions  # noqa: E402
from wholeturn.engines.local.models import kernels, machine, weight_cache  # noqa: E402
from wholeturn.engines.local.models.load import load_network  # noqa: E402
from wholeturn.engines.local.models.native import NativeNetwork  # noqa: E402
from wholeturn.engines.local.models.paged import PagedNetwork  # noqa: E402
from wholeturn.engines.local.models.pretrained import choose_device, choose_network  # noqa: E402
from wholeturn.engines.local.models.transformers_network import TransformersNetwork  # noqa: E402
from wholeturn.engines.local.network import Readout, Span  # noqa: E402

VOCABULARY = 203  # not a whole number of panels
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
GRANITE_4 = GRANITE | {
    "num_local_experts": 0,
    "shared_intermediate_size": 192,
    "layer_types": ["attention"] * 2,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
# name: (the network that must be chosen, model type, configuration)
MODELS = {
    "llama": (NativeNetwork, "llama", {"tie_word_embeddings": True}),
    "llama3-rope": (NativeNetwork, "llama", {"rope_parameters": LLAMA3_ROPE, "mlp_bias": True}),
    "mistral": (NativeNetwork, "mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "qwen2-yarn": (NativeNetwork, "qwen2", {"rope_parameters": YARN_ROPE, "num_key_value_heads": 4}),
    "qwen3": (NativeNetwork, "qwen3", {"head_dim": 64, "num_attention_heads": 14, "attention_bias": True}),
    "smollm3": (NativeNetwork, "smollm3", {"no_rope_layers": [0, 1], "rope_parameters": YARN_ROPE}),
    "granite": (NativeNetwork, "granite", GRANITE | {"mlp_bias": True, "rope_parameters": LINEAR_ROPE}),
    "granite-4": (NativeNetwork, "granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite-4-unturned": (NativeNetwork, "granitemoehybrid", GRANITE_4),
    "olmo2": (PagedNetwork, "olmo2", {}),
    "llama-odd-size": (PagedNetwork, "llama", {"intermediate_size": 100}),
    "mistral-window": (PagedNetwork, "mistral", {"sliding_window": 20}),
    "gemma2": (PagedNetwork, "gemma2", {"sliding_window": 20, "head_dim": 32, "attn_logit_softcapping": 2.0}),
    "gemma3": (PagedNetwork, "gemma3_text", {"sliding_window": 20, "head_dim": 32}),
    "gpt2": (PagedNetwork, "gpt2", {}),
    "phi3": (PagedNetwork, "phi3", {}),
    "mixtral": (PagedNetwork, "mixtral", EXPERTS),
    "gpt-oss": (PagedNetwork, "gpt_oss", EXPERTS | {"sliding_window": 20, "rope_parameters": YARN_ROPE}),
    "bloom": (TransformersNetwork, "bloom", {}),
    "lfm2": (TransformersNetwork, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "mamba": (TransformersNetwork, "mamba", {}),
}


@pytest.fixture(scope="module", autouse=True)
def share_each_step_between_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def make_model(name, dtype=torch.float32):
    _, model_type, settings = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SMALL | settings))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=dtype)
    model.eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide their loss
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def texts(*lengths):
    return [np.random.default_rng(length).integers(3, VOCABULARY, length).tolist() for length in lengths]


def plain_logits(model, tokens):
    # On some CPUs torch's first pass in a process is off by 1e-3 from all its later ones.
    _, output = (model(torch.tensor([tokens]), use_cache=False) for _ in range(2))
    return output.logits[0].float().numpy()


def run(network, sequences, cuts):
    """Feed the sequences side by side, in spans of the given sizes. Returns the logits at every position."""
    per_sequence = 128 // network.block_tokens
    network.allocate(per_sequence * len(sequences))
    tables = np.random.default_rng(0).permutation(network.block_count).reshape(len(sequences), -1).tolist()
    rows = [[] for _ in sequences]
    for step in range(max(map(len, sequences))):
        spans = []
        for owner, tokens in enumerate(sequences):
            start = len(rows[owner])
            if piece := tokens[start : start + cuts[(step + owner) % len(cuts)]]:
                spans.append(Span(owner, piece, start, tables[owner], list(map(Readout, range(len(piece))))))
        for span, logits in zip(spans, network.forward(spans) if spans else [], strict=True):
            rows[span.owner] += logits
    return [np.stack(logits) for logits in rows]


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers_alone_and_in_a_mixed_batch(name):
    model, sequences = make_model(name), texts(90, 41, 7, 33, 64)
    expected = [plain_logits(model, tokens) for tokens in sequences]
    network = choose_network(model, LocalOptions(dtype="float32"))
    assert type(network) is MODELS[name][0]
    np.testing.assert_allclose(run(network, sequences[:1], [90])[0], expected[0], atol=5e-4)
    for actual, wanted in zip(run(network, sequences, [1, 23, 1, 1, 4, 1]), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=5e-4)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", "float32"), ("llama", "bfloat16"), ("gpt2", "float32"), ("bloom", "float32")],
)
def test_a_readout_of_some_ids_is_that_part_of_the_whole(name, dtype):
    network, (tokens,) = choose_network(make_model(name, getattr(torch, dtype)), LocalOptions()), texts(7)
    network.allocate(2)
    ids = np.array([0, 1, 17, 100, VOCABULARY - 1])
    whole = network.forward([Span(0, tokens, 0, [0], [Readout(2), Readout(6)])])[0]
    some = network.forward([Span(0, tokens, 0, [0]), Span(1, tokens, 0, [1], [Readout(2, ids), Readout(6)])])
    assert some[0] == []
    np.testing.assert_allclose(some[1][0], whole[0][ids], atol=1e-5)
    np.testing.assert_allclose(some[1][1], whole[1], atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
def test_native_logits_do_not_depend_on_the_batch_or_the_cuts_by_a_single_bit(precision):
    model = make_model("qwen3", torch.float32 if precision == "float32" else torch.bfloat16)
    network = choose_network(model, LocalOptions(quantization=precision if "int" in precision else None))
    sequences = texts(120, 41, 7)
    alone = run(network, sequences[:1], [1])[0]
    assert np.array_equal(alone, run(network, sequences, [110, 2, 5])[0])


def test_packed_weights_are_kept_for_the_next_start_of_the_same_model_only(tmp_path, monkeypatch):
    (kept := tmp_path / "kept").mkdir()
    monkeypatch.setattr(weight_cache, "_folder", lambda: kept)
    monkeypatch.setattr(weight_cache, "_LEAST_BYTES", 0)
    monkeypatch.setattr(weight_cache.WeightCache, "save", weight_cache.WeightCache._save)
    model = make_model("qwen3", torch.bfloat16)
    model.save_pretrained(tmp_path / "model")

    def start(**options):
        network = load_network(ModelSource(str(tmp_path / "model")), LocalOptions(device="cpu", **options))[0]
        return network._matrices.has_packed, run(network, texts(20), [9])[0].tobytes()

    _, logits = start()
    assert start() == (False, logits)
    (file,) = kept.iterdir()
    file.write_bytes(whole := file.read_bytes()[:-1000])
    assert (start(), start(), start(weight_cache_bytes=0)) == (
        (True, logits),
        (False, logits),
        (True, logits),
    )

    assert start(quantization="int8")[0] and len(list(kept.iterdir())) == 2
    model.lm_head.weight *= 2
    model.save_pretrained(tmp_path / "model")
    has_packed, changed = start(weight_cache_bytes=len(whole) + 1000)
    assert has_packed and changed != logits
    assert [each.stat().st_size for each in kept.iterdir() if each != file] == [
        len(whole) + 1000
    ] and not file.exists()


def error(actual, expected):
    return (actual - expected).std() / expected.std()


@pytest.mark.parametrize("name", MODELS)
def test_greedy_bfloat16_output_from_files_is_that_of_transformers_within_rounding(name, tmp_path):
    model, (tokens,) = make_model(name, torch.bfloat16), texts(30)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    network = load_network(ModelSource(str(tmp_path)), LocalOptions(device="cpu"))[0]
    assert type(network) is MODELS[name][0]
    start = 0
    for _ in range(12):
        readouts = [Readout(len(tokens) - start - 1)]
        ((logits,),) = network.forward([Span(0, tokens[start:], start, range(8), readouts)])
        start, tokens = len(tokens), [*tokens, int(logits.argmax())]
    expected = plain_logits(model.float(), tokens[:-1])[-12:]
    shortfalls = expected.max(1) - expected[range(12), tokens[-12:]]
    assert shortfalls.max() < 0.05 * expected.std()


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize(
    "name", ["granite-4", "llama-odd-size", "gemma3", "gpt2", "mixtral", "lfm2", "mamba"]
)
def test_rounded_weights_stay_close_on_each_network(name, model_impl):
    sequences = texts(40)
    expected = plain_logits(make_model(name, torch.bfloat16).float(), sequences[0])
    errors = {}
    for bits in ("int8", "int4"):
        options = LocalOptions(quantization=bits, model_impl=model_impl)
        network = choose_network(model := make_model(name, torch.bfloat16), options)
        assert network.paged == (MODELS[name][0] is not TransformersNetwork)
        if name == "mixtral":  # no expert is left whole
            assert not any(weight.ndim == 3 for weight in model.parameters())
        errors[bits] = error(run(network, sequences, [9])[0], expected)
    assert errors["int8"] < 0.08 and 2 * errors["int8"] < errors["int4"] < 0.6  # unrelated logits give 1.4


@pytest.mark.parametrize("bits", [None, "int8", "int4"])
def test_without_a_compiler_or_the_private_calls_of_torch_a_model_still_runs(bits, monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.delattr(torch, "_weight_int8pack_mm")
    monkeypatch.delattr(torch, "_weight_int4pack_mm_for_cpu")
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    network = choose_network(make_model("granite", torch.bfloat16), LocalOptions(quantization=bits))
    assert type(network) is PagedNetwork and "install a C compiler" in caplog.text
    expected = plain_logits(make_model("granite", torch.bfloat16).float(), *texts(20))
    assert error(run(network, texts(20), [9])[0], expected) < {None: 1e-4, "int8": 0.05, "int4": 0.4}[bits]


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_each_vector_width_is_as_close_to_float32_as_transformers_is_in_bfloat16(lanes, monkeypatch):
    """A width that this CPU lacks is compiled from the portable code, which Arm uses too."""
    model, sequences = make_model("qwen2-yarn", torch.bfloat16), texts(30, 9)
    theirs, usual = (
        plain_logits(model, sequences[0]),
        choose_network(model, LocalOptions(quantization="int4")),
    )
    monkeypatch.setattr(kernels, "build", functools.partial(kernels.build, flags=(f"-DLANES={lanes}", "-O0")))
    whole, eight, four = (
        run(choose_network(model, LocalOptions(quantization=bits)), sequences, [9, 1])[0]
        for bits in (None, "int8", "int4")
    )
    expected = plain_logits(model.float(), sequences[0])
    assert error(whole, expected) < error(theirs, expected) < 0.05
    assert error(eight, expected) < 0.05
    assert error(four, run(usual, sequences, [9, 1])[0]) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_a_nan_stays_in_its_sequence_and_does_not_outlive_it(name, dtype):
    model = make_model(name, dtype)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    model.get_input_embeddings().weight[1] = torch.nan
    expected = plain_logits(model, [5, 6])[-1]
    network = choose_network(model, LocalOptions())
    network.allocate(2)
    network.forward([Span(0, [1] * 5, 0, [0]), Span(1, [5], 0, [1])])
    sick, well = network.forward([Span(0, [4], 5, [0], [Readout(0)]), Span(1, [6], 1, [1], [Readout(0)])])
    (heir,) = network.forward([Span(2, [5, 6], 0, [0], [Readout(1)])])
    assert np.isnan(sick[0]).all()
    np.testing.assert_allclose(
        [well[0], heir[0]], [expected, expected], atol=5e-4 if dtype == torch.float32 else 0.1
    )


@pytest.fixture
def folder(tmp_path):
    make_model("llama").save_pretrained(tmp_path)
    return tmp_path


def test_the_context_is_cut_to_the_cache_unless_it_was_asked_for(folder):
    source, small = ModelSource(str(folder)), 128 * 1024  # a token takes 1 KiB
    assert load_network(source, LocalOptions())[1] == 256
    assert load_network(source, LocalOptions(kv_cache_memory_bytes=small))[1] == 128
    with pytest.raises(SetupError, match="raise --kv-cache-memory-bytes"):
        load_network(source, LocalOptions(kv_cache_memory_bytes=small, max_model_len=200))
    with pytest.raises(SetupError, match="limit of 256"):
        load_network(source, LocalOptions(max_model_len=257))


def test_missing_or_broken_weights_are_a_setup_error(folder):
    config = AutoConfig.from_pretrained(folder)
    config.num_hidden_layers += 1
    config.save_pretrained(folder)
    with pytest.raises(SetupError, match=r"it has no model\.layers\.2"):
        load_network(ModelSource(str(folder)), LocalOptions())
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(SetupError, match="cannot load"):
        load_network(ModelSource(str(folder)), LocalOptions())


def test_a_llama_shaped_model_loads_without_torch_and_compiles_only_once(folder):
    load_network(ModelSource(str(folder)), LocalOptions(device="cpu"))
    script = """
import subprocess, sys
from wholeturn.core.source import ModelSource
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.local.models.load import load_network
subprocess.run = sys.modules["torch"] = sys.modules["transformers"] = None
load_network(ModelSource(sys.argv[1]), LocalOptions(device="cpu", quantization="int4"))
"""
    subprocess.run([sys.executable, "-c", script, folder], check=True)


@pytest.mark.parametrize("change", ["float16", "older configuration", "missing setting", "other size"])
def test_files_are_read_as_transformers_reads_them(change, tmp_path):
    make_model("llama3-rope", torch.float16 if change == "float16" else torch.float32).save_pretrained(
        tmp_path
    )
    source, config = ModelSource(str(tmp_path)), json.loads((tmp_path / "config.json").read_bytes())
    if change == "older configuration":
        config["rope_scaling"], config["torch_dtype"] = config.pop("rope_parameters"), config.pop("dtype")
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    if change == "missing setting":
        del config["rms_norm_eps"]
    if change == "other size":
        config["intermediate_size"] *= 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    if change == "other size":
        with pytest.raises(SetupError, match="cannot load"):
            load_network(source, LocalOptions(device="cpu"))
        return
    network = load_network(source, LocalOptions(device="cpu"))[0]
    expected = plain_logits(
        AutoModelForCausalLM.from_pretrained(tmp_path).float().requires_grad_(False), *texts(60)
    )
    assert type(network) is NativeNetwork
    np.testing.assert_allclose(run(network, texts(60), [60])[0], expected, atol=5e-4)


def test_an_fp8_checkpoint_loads(tmp_path):
    from safetensors.torch import save_file

    model, tensors = make_model("qwen3", torch.bfloat16), {}
    for name, weight in model.state_dict().items():
        if name.endswith("proj.weight"):
            scales = torch.full([size // 32 for size in weight.shape], 2.0**-8)
            tensors[f"{name}_scale_inv"], narrow = scales, (weight * 2**8).to(torch.float8_e4m3fn)
            weight.copy_(narrow.float() / 2**8)
        tensors[name] = narrow if f"{name}_scale_inv" in tensors else weight
    save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    model.config.save_pretrained(tmp_path)
    network = load_network(ModelSource(str(tmp_path)), LocalOptions(device="cpu"))[0]
    assert error(run(network, texts(20), [9])[0], plain_logits(model.float(), *texts(20))) < 0.05


def test_a_gpu_is_chosen_when_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [choose_device(asked).type for asked in ("auto", "cpu")] == ["mps", "cpu"]
    with pytest.raises(SetupError, match="no such device"):
        choose_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device("auto").type == "cuda"


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert machine.cpu_quota() > 1000 and machine.memory_bytes() > 4096
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("4096\n")
    assert (machine.cpu_quota(), machine.memory_bytes()) == (2, 4096)
