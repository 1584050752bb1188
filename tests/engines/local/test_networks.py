"""Each network against plain transformers, on tiny models with random weights."""

import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

from wholeturn.core.errors import SetupError  # noqa: E402
from wholeturn.core.source import ModelSource  # noqa: E402
from wholeturn.engines.local import LocalOptions  # noqa: E402
from wholeturn.engines.local.models import kernels, machine  # noqa: E402
from wholeturn.engines.local.models.load import choose_network, load_network  # noqa: E402
from wholeturn.engines.local.models.native import NativeNetwork  # noqa: E402
from wholeturn.engines.local.models.paged import PagedNetwork  # noqa: E402
from wholeturn.engines.local.models.stock import StockNetwork  # noqa: E402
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
# name: (the network that must be chosen, model type, configuration)
MODELS = {
    "llama": (NativeNetwork, "llama", {"tie_word_embeddings": True}),
    "llama3-rope": (NativeNetwork, "llama", {"rope_parameters": LLAMA3_ROPE, "mlp_bias": True}),
    "mistral": (NativeNetwork, "mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "qwen2-yarn": (NativeNetwork, "qwen2", {"rope_parameters": YARN_ROPE, "num_key_value_heads": 4}),
    "qwen3": (NativeNetwork, "qwen3", {"head_dim": 64, "num_attention_heads": 14, "attention_bias": True}),
    "llama-odd-size": (PagedNetwork, "llama", {"intermediate_size": 100}),
    "mistral-window": (PagedNetwork, "mistral", {"sliding_window": 20}),
    "gemma2": (PagedNetwork, "gemma2", {"sliding_window": 20, "head_dim": 32, "attn_logit_softcapping": 2.0}),
    "gemma3": (PagedNetwork, "gemma3_text", {"sliding_window": 20, "head_dim": 32}),
    "gpt2": (PagedNetwork, "gpt2", {}),
    "phi3": (PagedNetwork, "phi3", {}),
    "mixtral": (PagedNetwork, "mixtral", EXPERTS),
    "gpt-oss": (PagedNetwork, "gpt_oss", EXPERTS | {"sliding_window": 20, "rope_parameters": YARN_ROPE}),
    "bloom": (StockNetwork, "bloom", {}),
    "lfm2": (StockNetwork, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "mamba": (StockNetwork, "mamba", {}),
}


@pytest.fixture(scope="module", autouse=True)
def build_each_kernel_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "build", functools.cache(kernels.build))
        yield


@pytest.fixture(scope="module", autouse=True)
def share_each_step_between_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def make_model(name, dtype=torch.float32):
    _, model_type, settings = MODELS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SMALL | settings)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_native_logits_do_not_depend_on_the_batch_or_the_cuts_by_a_single_bit(dtype):
    network, sequences = choose_network(make_model("qwen3", dtype), LocalOptions()), texts(90, 41, 7)
    alone = run(network, sequences[:1], [1])[0]
    assert np.array_equal(alone, run(network, sequences, [60, 2, 5])[0])


def test_int8_stays_close_to_float32():
    model, sequences = make_model("qwen2-yarn", torch.bfloat16), texts(70)
    actual = run(choose_network(model, LocalOptions(quantization="int8")), sequences, [9])[0]
    expected = plain_logits(model.float(), sequences[0])
    assert (actual - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_bfloat16_at_each_vector_width_is_as_close_to_float32_as_transformers_is(lanes):
    model, sequences = make_model("qwen2-yarn", torch.bfloat16), texts(70, 20)
    network = NativeNetwork(model, kernels.build("bfloat16", "bfloat16", (f"-DLANES={lanes}", "-O0")))
    actual, theirs = run(network, sequences, [9, 1])[0], plain_logits(model, sequences[0])
    expected = plain_logits(model.float(), sequences[0])
    assert (actual - expected).std() < (theirs - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_a_nan_stays_in_its_sequence_and_does_not_outlive_it(name):
    model = make_model(name)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    model.get_input_embeddings().weight[1] = torch.nan
    expected = plain_logits(model, [5, 6])[-1]
    network = choose_network(model, LocalOptions())
    network.allocate(2)
    network.forward([Span(0, [1] * 5, 0, [0]), Span(1, [5], 0, [1])])
    sick, well = network.forward([Span(0, [4], 5, [0], [Readout(0)]), Span(1, [6], 1, [1], [Readout(0)])])
    (heir,) = network.forward([Span(2, [5, 6], 0, [0], [Readout(1)])])
    assert np.isnan(sick[0]).all()
    np.testing.assert_allclose([well[0], heir[0]], [expected, expected], atol=5e-4)


def test_without_a_compiler_the_model_still_runs_but_int8_is_refused(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(kernels, "build", kernels.build.__wrapped__)
    assert type(choose_network(make_model("llama"), LocalOptions())) is PagedNetwork
    assert "install a C compiler" in caplog.text
    with pytest.raises(SetupError, match="int8 needs"):
        choose_network(make_model("llama"), LocalOptions(quantization="int8"))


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


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert machine.cpu_quota() > 1000 and machine.memory_bytes() > 4096
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("4096\n")
    assert (machine.cpu_quota(), machine.memory_bytes()) == (2, 4096)
