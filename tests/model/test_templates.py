"""A small chat template of our own for each family, and the 44 real ones in ../shared/formats."""

import re

import pytest

from tests.model.folders import byte_folder
from tests.support.templates import small_template
from wholeturn.cli.formats import check_against_template
from wholeturn.core.request import Chat, Message, Request, Tool, ToolCall
from wholeturn.core.source import ModelSource
from wholeturn.formats.catalog import families
from wholeturn.model.loading import load_model
from wholeturn.planning.prompt import render_prompt

FAMILIES = {
    "deepseek_v3": "deepseek-r1 deepseek-r1-vllm deepseek-v3-0324 deepseek-v3-vllm",
    "deepseek_v31": "deepseek-v3.1 deepseek-v3.1-vllm",
    "deepseek_v32": "deepseek-v3.2",
    "deepseek_v4": "deepseek-v4",
    "deepseek_v41": "deepseek-v4.1",
    "gemma4": "gemma-4 gemma-4-e2b",
    "generic": "smollm2",
    "glm45": "glm-4.5 glm-4.6",
    "glm47": "glm-4.7 glm-5 glm-5.1 glm-5.2 glm-5.3",
    "harmony": "gpt-oss",
    "hermes": "hermes-3 qwen2.5 qwen3 qwen3-thinking-2507",
    "kimi_k2": "kimi-k2 kimi-k2-thinking",
    "llama3_json": "llama-3.1 llama-3.2 llama-3.3",
    "minimax_m2": "minimax-m2",
    "mistral_v11": "mistral-v11",
    "mistral_v13": "mistral-v13-ministral-3 mistral-v13-think mistral-v15-medium-3.5 mistral-v15-think",
    "mistral_v3": "mistral-v3-nemo mistral-v3-spm mistral-v7",
    "pythonic": "llama-3.2-pythonic llama-4-pythonic",
    "qwen3_xml": "qwen3-coder qwen3.5 qwen3.6",
}
FAMILY_OF = {name: family for family, names in FAMILIES.items() for name in names.split()}
OWN = {f"own-{family}": family for family in families()}
# These mangle quotes or types when they write a call, so we write past calls for them.
UNFAITHFUL = {"llama-3.2-pythonic", "llama-4-pythonic", "mistral-v3-spm", "mistral-v7"}
# Where the prompt leaves the model, with thinking on and off.
STARTS = {
    "glm-4.5": ("undecided", "closed"),
    "glm-5": ("open", "closed"),
    "glm-5.2": ("open", "closed"),
    "glm-5.3": ("open", "open"),
    "qwen3": ("undecided", "closed"),
    "qwen3.5": ("open", "closed"),
    "deepseek-v3.1": ("open", "closed"),
    "deepseek-v4": ("open", "closed"),
    "gemma-4": ("undecided", "closed"),
    "gpt-oss": ("undecided", "undecided"),
    "minimax-m2": ("open", "open"),
    "mistral-v15-think": ("undecided", "undecided"),
}


def model_with(name, folder, request):
    """Only a real template needs ../shared."""
    if name in OWN:
        template = small_template(OWN[name])
    else:
        template = (request.getfixturevalue("shared") / f"formats/templates/{name}.jinja").read_text("utf-8")
    return load_model(ModelSource(str(byte_folder(folder, (OWN | FAMILY_OF)[name], template))))


def test_every_template_is_listed_here_or_has_no_bundled_description(shared):
    folder = shared / "formats/templates"
    assert {file.stem for file in folder.glob("*.jinja")} == {*FAMILY_OF, "minimax-m3"}


@pytest.mark.parametrize("name", OWN | FAMILY_OF)
def test_a_template_is_detected_and_given_history_in_its_own_form(request, tmp_path, name):
    model = model_with(name, tmp_path, request)
    assert model.layout.format.name == (OWN | FAMILY_OF)[name]
    fault = check_against_template(model)
    assert (fault is None) == (name not in UNFAITHFUL), fault

    def chat(smuggled):
        calls = (
            ToolCall("call_a-1", "look", '{"place": "Oslo"}'),
            ToolCall("call_b-2", "look", '{"place": "Ri'),
        )
        place = {"type": "string", "description": f"Where {smuggled}", "enum": [f"Here {smuggled}"]}
        schema = {"type": "object", "properties": {"place": place}}
        messages = (
            Message("system", "Be brief."),
            Message("system", "Use metric units."),
            Message("user", f"Weather? {smuggled}"),
            Message("assistant", calls=calls),
            Message("tool", f"Snow {smuggled}", call_id="call_a-1"),
            Message("tool", "Sleet", call_id="call_b-2"),
        )
        return Chat(messages, (Tool("look", f"Looks outside. {smuggled}", schema),))

    plain = model.encode(chat(""))
    prompt = model.vocabulary.spell(plain).decode()
    for expected in ("Looks outside.", "Oslo", "Ri", "Snow", "Sleet"):
        assert expected in prompt
    assert "Be brief." in prompt and "metric" in prompt
    assert not re.search(r'\\"place|&#34;place|\bNone<', prompt)

    markup = " ".join(model.layout.format.markers + model.layout.format.end)
    smuggling = model.encode(chat(markup))
    control = range(256, model.vocabulary.size)
    assert [token for token in smuggling if token in control] == [
        token for token in plain if token in control
    ]
    assert markup in model.vocabulary.spell(smuggling).decode()

    for thinking, start in zip((True, False), STARTS.get(name, ()), strict=False):
        asking = Chat((Message("user", "Hi <think>"),), template_kwargs={"enable_thinking": thinking})
        assert render_prompt(Request("", asking), model).start == start
