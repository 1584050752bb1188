"""The flags about a model's files mean what was typed."""

import json
from dataclasses import replace

import pytest

from tests.model.folders import byte_folder
from tests.support.models import mistral_folder
from tests.support.turns import plan_for
from wholeturn.core.errors import SetupError
from wholeturn.core.request import Chat, Message, Sampling
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model
from wholeturn.model.mistral import MistralTokenizer
from wholeturn.model.tokenizer import load_tokenizer

OURS, THEIRS = (
    f"{{% for m in messages %}}{who}: {{{{ m.content }}}}{{% endfor %}}" for who in ("ours", "theirs")
)


@pytest.fixture
def folder(tmp_path):
    return byte_folder(tmp_path, "generic", THEIRS)


def prompt_of(source):
    model = load_model(source)
    return model.vocabulary.spell(model.encode(Chat((Message("user", "Hi"),)))).decode()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("given.jinja", "\ufeff" + OURS),
        ("given.json", json.dumps({"chat_template": OURS})),
        ("given", json.dumps({"chat_template": [{"name": "default", "template": OURS}]})),
    ],
)
def test_a_template_file_is_read_in_any_of_its_forms(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    assert prompt_of(ModelSource(str(folder), chat_template=str(folder / name))) == "ours: Hi"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("404: Not Found", "leaves out the user's message. It begins '404"),
        ("", "leaves out the user's message"),
        ('{"eos_token": "x"}', 'no "chat_template"'),
        ("\n{% for m in messages %}", "not valid Jinja, at line 2"),
    ],
)
def test_a_file_that_is_no_template_is_refused(folder, text, cause):
    (file := folder / "given.jinja").write_text(text)
    with pytest.raises(SetupError, match=cause):
        load_model(ModelSource(str(folder), chat_template=str(file)))


def test_overridden_penalties_are_defaults_and_the_overridden_length_is_a_cap(folder):
    overrides = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "max_new_tokens": 20}
    plan = plan_for(load_model(ModelSource(str(folder), generation_overrides=overrides)), max_tokens=500)
    assert (plan.sampling.presence_penalty, plan.sampling.frequency_penalty, plan.budget_tokens) == (
        1.5,
        0.5,
        20,
    )
    asked = replace(plan, request=replace(plan.request, sampling=Sampling(presence_penalty=0)))
    assert (asked.sampling.presence_penalty, asked.sampling.frequency_penalty) == (0, 0.5)


def test_the_models_own_length_is_only_a_default(folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": 20}')
    model = load_model(ModelSource(str(folder)))
    assert [plan_for(model, max_tokens=asked).budget_tokens for asked in (None, 500)] == [20, 500]


def test_a_model_in_object_storage_is_read_from_its_tokenizer(folder):
    assert prompt_of(ModelSource("s3://bucket/model", tokenizer=str(folder))) == "theirs: Hi"
    with pytest.raises(SetupError, match="give --tokenizer"):
        load_model(ModelSource("s3://bucket/model"))


def test_a_fine_tunes_template_wins_over_a_stray_tekken_file(folder):
    source = ModelSource(str(mistral_folder(folder, 3)))
    assert prompt_of(source) == "theirs: Hi"
    (folder / "consolidated.safetensors").touch()
    assert isinstance(load_tokenizer(source), MistralTokenizer)
