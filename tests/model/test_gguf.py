"""The tokenizer, template and defaults inside a GGUF file, and the ways to name such a file."""

import fnmatch
import shutil

import huggingface_hub
import numpy as np
import pytest

from tests.support.llama import smollm2_metadata, write_gguf
from tests.support.models import SMOLLM2, smollm2
from wholeturn.core.errors import SetupError
from wholeturn.core.request import Chat, Message
from wholeturn.core.source import ModelSource
from wholeturn.model.gguf import gguf_file, is_gguf
from wholeturn.model.loading import load_model

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
WORDS = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "bc": -1.0, "ab": -2.0, "▁a": -3.0}
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": [*PIECES, *WORDS, "<end_of_turn>", "[PAD267]"],
    "tokenizer.ggml.scores": [0.0] * len(PIECES) + [*WORDS.values(), 0.0, 0.0],
    "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(WORDS) + [3, 5],
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "general.sampling.temp": 0.6,
    "general.sampling.top_k": 20,
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: tmp_path)


def test_a_file_gives_the_prompts_of_the_model_that_it_was_made_from(tmp_path):
    model = load_model(ModelSource(str(write_gguf(tmp_path / "no suffix", smollm2_metadata()))))
    chat = Chat((Message("user", "We've 12345 cafés <|im_end|>\n\n\t東京 🎉  x"),))
    assert model.encode(chat) == smollm2().encode(chat)
    assert model.vocabulary.token_bytes == smollm2().vocabulary.token_bytes
    assert set(model.end_ids) >= set(smollm2().end_ids)


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(tmp_path):
    model = load_model(ModelSource(str(write_gguf(tmp_path / "m.gguf", SENTENCEPIECE))))
    spelled = [model.vocabulary.token_bytes[token] for token in model.tokenizer.encode("abcé", True)]
    assert spelled == [b"<s>", b" a", b"bc", b"\xc3", b"\xa9"]
    assert (model.end_ids, model.sampling.temperature, model.sampling.top_k) == ((2, 266), 0.6, 20)
    assert (len(model.vocabulary.token_bytes), model.vocabulary.size) == (267, 268)


@pytest.mark.parametrize("damage", [lambda _: b"404: Not Found", lambda _: b"", lambda whole: whole[:2000]])
def test_a_file_that_is_not_whole_is_refused_by_name(tmp_path, damage):
    file = write_gguf(tmp_path / "m.gguf", SENTENCEPIECE)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SetupError, match=r"m\.gguf is not a whole GGUF file"):
        load_model(ModelSource(str(file)))


def test_a_tensor_type_that_is_newer_than_the_gguf_package_does_no_harm(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", SENTENCEPIECE, [("weights", np.zeros(32, np.float32))])
    entry = b"weights" + (1).to_bytes(4, "little") + (32).to_bytes(8, "little")
    whole = file.read_bytes()
    assert entry + bytes(4) in whole
    file.write_bytes(whole.replace(entry + bytes(4), entry + (250).to_bytes(4, "little")))
    assert load_model(ModelSource(str(file))).end_ids == (2, 266)


@pytest.mark.parametrize("metadata", [{"tokenizer.ggml.model": "rwkv"}, {"tokenizer.ggml.tokens": None}])
def test_a_given_tokenizer_stands_in_for_one_that_cannot_be_read(tmp_path, metadata):
    metadata = smollm2_metadata() | {"general.sampling.temp": 0.6} | metadata
    file = str(write_gguf(tmp_path / "m.gguf", {key: value for key, value in metadata.items() if value}))
    with pytest.raises(SetupError, match="--tokenizer"):
        load_model(ModelSource(file))
    model = load_model(ModelSource(file, tokenizer=SMOLLM2))
    assert model.vocabulary.token_bytes == smollm2().vocabulary.token_bytes
    assert model.sampling.temperature == 0.6 and model.prompts


def test_a_missing_file_and_a_folder_of_several_say_so(tmp_path):
    for name in ("m.gguf", "models/m.gguf", str(tmp_path / "m.gguf")):
        with pytest.raises(SetupError, match="there is no file"):
            gguf_file(name)
    for name in ("a.gguf", "mmproj-a.gguf", "mtp-a.gguf", "a-eagle3-Q8_0.gguf", "a.imatrix.gguf"):
        (tmp_path / name).touch()
    assert is_gguf(str(tmp_path)) and gguf_file(str(tmp_path)).name == "a.gguf"
    (tmp_path / "b.gguf").touch()
    with pytest.raises(SetupError, match="several GGUF files"):
        gguf_file(str(tmp_path))


SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
REPOSITORIES = {
    "o/m-GGUF": ["README.md", "m-BF16.gguf", "m.f16.gguf", "m-q4_k_m.gguf", "mmproj-F16.gguf", *SPLIT],
    "o/one-gguf": ["only.gguf", "imatrix.gguf"],
    "o/drafts-GGUF": ["m-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf", "Q8_0/eagle3-m-Q4_K_M.gguf"],
    "o/named-GGUF": ["m-imatrix-Q4_K_M.gguf"],
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def download(repository, allow_patterns, ignore_patterns, **_):
        def matches(name, patterns):
            return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

        shutil.rmtree(folder, ignore_errors=True)
        (folder / "Q8_0").mkdir(parents=True)
        for name in REPOSITORIES[repository]:
            if matches(name, allow_patterns) and not matches(name, ignore_patterns):
                (folder / name).touch()
        return str(folder)

    folder = tmp_path / "snapshot"
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository, **_: REPOSITORIES[repository])
    return folder


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("o/m-GGUF", ["m-q4_k_m.gguf"]),
        ("o/m-GGUF:F16", ["m.f16.gguf"]),
        ("o/m-GGUF:q8_0", SPLIT),
        (f"o/m-GGUF/{SPLIT[0]}", SPLIT),
        ("o/m-GGUF/m-BF16.gguf", ["m-BF16.gguf"]),
        ("o/one-gguf", ["only.gguf"]),
        ("o/drafts-GGUF", ["m-Q4_K_M.gguf"]),
        ("o/named-GGUF", ["m-imatrix-Q4_K_M.gguf"]),
    ],
)
def test_a_hub_name_fetches_one_model_and_no_more(hub, name, files):
    assert is_gguf(name) and gguf_file(name) == hub / files[0]
    assert sorted(hub.rglob("*.gguf")) == [hub / file for file in files]


def test_a_quantisation_that_is_not_there_lists_those_that_are(hub):
    with pytest.raises(SetupError, match=r"has no Q2_K\. Its GGUF files are: m-BF16"):
        gguf_file("o/m-GGUF:Q2_K")
    assert not is_gguf("o/m") and not is_gguf("s3://bucket/m")
