"""A format is learned from a chat template alone, and then reads what that template writes."""

import json
import logging
import re
from pathlib import Path

import pytest

from tests.support.scripted import tokens_of
from tests.support.template_folders import template_folder
from tests.support.templates import UNBUNDLED, small_template
from tests.support.turns import plan_for, replay, say, tool
from wholeturn.cli import main
from wholeturn.cli.formats import check_against_template
from wholeturn.core.errors import SetupError
from wholeturn.core.request import Chat, Message, Request
from wholeturn.core.source import ModelSource
from wholeturn.formats.catalog import families
from wholeturn.formats.description import as_toml, read_format
from wholeturn.formats.learning.turns import Tokens
from wholeturn.model import bounded
from wholeturn.model.choosing import Evidence, choose_format
from wholeturn.model.loading import load_model
from wholeturn.planning.prompt import render_prompt

STRING = {"type": "string"}
STOPS = {"type": "array", "items": tool("", town=STRING, nights={"type": "integer"}).parameters}
TOOLS = (tool("plan_trip", title=STRING, stops=STOPS, flexible={"type": "boolean"}), tool("get-time"))
# None of these is a sentinel, and the title has the look of a number.
TRIP = {"title": "1984", "stops": [{"town": 'Bø "i"\nTelemark', "nights": 2}], "flexible": False}
CALLS = [("plan_trip", TRIP), ("get-time", {})]
ASK = Message("user", "Plan it.")
ECHO = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
GENERIC = small_template("generic")


def load(folder, template, **source):
    return load_model(ModelSource(str(template_folder(folder, template)), **source))


def read_back(model, reasoning, text, calls):
    """Has the template write an answer, and feeds that to the grammar and the parser."""
    made = [
        {"id": f"functions.{name}:{n}" if model.layout.format.calls.ids == "numbered" else f"call0000{n}"}
        | {"type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    answer = {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": made}
    question = {"role": "user", "content": ASK.content}

    def render(*messages, **variables):
        return model.prompts.template.render({"messages": messages, "thinking": True, **variables})

    prompt, whole = render(question, add_generation_prompt=True), render(question, answer)
    start = render_prompt(Request("", Chat((ASK,), template_kwargs={"thinking": True})), model).start
    if not whole.startswith(prompt):  # the prompt opens reasoning, and past turns have none
        opener = model.layout.format.reasoning.open[0]
        prompt, start = prompt.rpartition(opener)[0], "closed"
    tokens = [*tokens_of(model, whole.removeprefix(prompt)), model.end_ids[0]]
    outcome = replay(plan_for(model, tools=TOOLS, start=start), tokens, group=3)
    assert not outcome.turn.resumes and outcome.end.closure is None, whole
    return outcome.reasoning, outcome.text, outcome.calls


@pytest.mark.parametrize("name", [*(name for name in families() if name != "generic"), *UNBUNDLED])
def test_a_learned_format_reads_turns_that_it_was_not_shown(tmp_path, caplog, name):
    template = small_template(name)
    model = load(tmp_path, template, format=name if name in UNBUNDLED else "learned")
    format = model.layout.format
    assert (model.origin, [r.message for r in caplog.records if "encoder" not in r.message]) == (
        "learned",
        [],
    )
    assert format.calls.parallel == (name not in ("harmony", "llama3_json"))

    probe = {"role": "assistant", "content": "", "reasoning": "Musing."}
    messages = [{"role": "user", "content": "?"}, probe]
    thought = "Musing." * (
        "Musing." in model.prompts.template.render({"messages": messages, "thinking": True})
    )
    calls = CALLS if format.calls.parallel else CALLS[:1]
    assert read_back(model, thought, "", calls) == (thought, "", calls)
    assert read_back(model, thought, "Go north.", []) == (thought, "Go north.", [])

    (file := tmp_path / "learned.toml").write_text(as_toml(format), encoding="utf-8")
    assert read_format(file) == format


def test_the_printed_description_can_be_edited_and_passed_back(tmp_path, capsys):
    folder = str(template_folder(tmp_path, small_template("seed_oss")))
    assert main(["formats", folder]) == 0
    printed = capsys.readouterr().out
    (file := tmp_path / "mine.toml").write_text(printed, encoding="utf-8")
    assert main(["formats", folder, "--tool-call-parser", str(file)]) == 0
    file.write_text(printed.replace("<function=", "<action="), encoding="utf-8")
    assert main(["formats", folder, "--tool-call-parser", str(file)]) == 1


@pytest.mark.parametrize("family", ["gemma4", "minimax_m2"])
def test_a_family_is_known_even_if_the_vocabulary_lacks_its_tokens(tmp_path, family):
    assert load(tmp_path, ECHO, chat_template=small_template(family)).layout.format.name == family


def test_kimis_template_is_given_its_tools_as_typescript(tmp_path):
    model = load(tmp_path, "{{ tools_ts_str }}" + small_template("kimi_k2").replace("tools | tojson", "''"))
    prompt = model.vocabulary.spell(model.encode(Chat((ASK,), TOOLS))).decode()
    assert "namespace functions {" in prompt and "nights: number" in prompt


def test_a_bundled_description_gives_way_if_the_template_only_looks_like_its_family(tmp_path):
    model = load(tmp_path, small_template("hermes").replace("'arguments':", "'args':"))
    assert model.origin == "learned"
    assert read_back(model, "", "", CALLS)[2] == CALLS


@pytest.mark.parametrize(
    ("example", "written"),
    [
        ('<do>\n{"name": <tool>, "args": <object>}\n</do>', "<do>\n{}\n</do>\n<do>\n{}\n</do>"),
        ('<do>[{"name": "f", "args": {"a": [1]}}, ...]</do>', "<do>[{}, {}]</do>"),
    ],
)
def test_a_template_that_writes_no_call_teaches_by_its_example(tmp_path, example, written):
    model = load(tmp_path, f"{{% if tools %}}Call {{{{ tools }}}} so: {example}{{% endif %}}" + GENERIC)
    text = written.format(*(json.dumps({"name": name, "args": values}) for name, values in CALLS))
    assert model.origin == "learned"
    assert replay(plan_for(model, tools=TOOLS), [*tokens_of(model, text), model.end_ids[0]]).calls == CALLS


@pytest.mark.parametrize(
    "footer",
    [
        "{% if not add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        "<|im_start|>system\n" + "Mind the rules. " * 9 + "<|im_end|>",
    ],
    ids=["header", "reminder"],
)
def test_what_a_template_puts_after_every_conversation_is_no_part_of_a_turn(tmp_path, footer):
    template = small_template("apertus")
    last = "{%- if add_generation_prompt"
    formats = [
        load(tmp_path, text).layout.format for text in (template, template.replace(last, footer + last))
    ]
    assert formats[0] == formats[1]


def test_a_family_is_not_chosen_for_calls_that_it_reads_only_as_slips(tmp_path):
    template = "{# <tool_call> #}" + small_template("hermes").replace("tool_call>", "tool_calls>")
    model = load(tmp_path, template)
    assert model.origin == "learned" and "<tool_calls>" in model.layout.format.markers


def test_the_check_passes_a_template_whose_results_follow_its_calls_with_no_end_token(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}[{{ m.content }}]{% else %}<|{{ m.role }}|>"
        "{{ m.content }}{% for c in m.tool_calls or [] %}<act>{{ c.function | tojson }}"
        "{% else %}<|end|>{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    model = load(tmp_path, template)
    assert (model.origin, check_against_template(model)) == ("learned", None)


def test_a_template_that_garbles_past_calls_is_a_warning(tmp_path, caplog):
    model = load(tmp_path, small_template("pythonic").replace("={{ value | tojson }}", "={{ value }}"))
    assert model.layout.format.name == "pythonic" and "garbles" in caplog.text


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("Calling {{ name }} with {{ arguments.items() | map('join', ' as ') | join(' ') }}.", "no markup"),
        ("<act>{{ name }} {{ arguments.keys() | list }}</act>", "leaves out the arguments"),
        ("{{ raise_exception('No calls, please') }}", "No calls, please"),
    ],
)
def test_a_template_with_tools_that_teaches_nothing_is_a_warning_with_its_cause(
    tmp_path, caplog, call, cause
):
    template = re.sub(r"<function_call>.*?tojson }}", lambda _: call, small_template("granite-20b-fc"))
    model = load(tmp_path, template)
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert model.origin == "generic" and cause in warning.message


@pytest.mark.parametrize("tag", ["think", "seed:think", "acme_reasoning"])
def test_reasoning_is_split_off_even_where_calls_are_not_learned(tmp_path, tag):
    dropping = f"{{% for m in messages %}}{{{{ m.content.split('</{tag}>')[-1] }}}}<|end|>{{% endfor %}}"
    model = load(tmp_path, f"{dropping}{{% if add_generation_prompt %}}<{tag}>{{% endif %}}")
    start = render_prompt(Request("", Chat((ASK,))), model).start
    outcome = say(plan_for(model, start=start), f"Hm.</{tag}>North.")
    assert (outcome.reasoning, outcome.text) == ("Hm.", "North.")


@pytest.mark.parametrize(
    "body",
    ["{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "{{ 'x' * 2**32 }}"],
)
def test_a_template_that_never_ends_or_eats_memory_stops_only_its_worker(tmp_path, monkeypatch, body):
    monkeypatch.setattr(bounded, "_WALL_S", 3)
    with pytest.raises(SetupError, match="cannot render a short conversation"):
        load(tmp_path, ECHO + body)


def vllm_names(kind):
    files = Path(__file__).parents[2].glob(f".venv-vllm/lib/*/site-packages/vllm/{kind}/__init__.py")
    source = "".join(file.read_text(encoding="utf-8") for file in files) or pytest.skip("vLLM is not set up")
    names = re.findall(r'^    "([\w-]+)": \(', source, re.MULTILINE)
    assert len(names) > 40
    return names


def test_every_tool_parser_of_vllm_starts_and_says_so_if_its_form_is_lost():
    for name in vllm_names("tool_parsers"):
        choice = choose_format(Evidence(ECHO, Tokens((), ())), name)
        assert bool(choice.warnings) == (choice.origin == "generic"), name


def test_every_reasoning_parser_of_vllm_starts_and_keeps_reasoning_from_the_answer(tmp_path):
    template_folder(tmp_path, ECHO)
    for name in vllm_names("reasoning"):
        model = load_model(ModelSource(str(tmp_path), reasoning_parser=name))
        reasoning = model.layout.format.reasoning
        outcome = say(plan_for(model), f"{reasoning.open[0]}Hm.{reasoning.close[0]}North.")
        assert (outcome.reasoning, outcome.text) == ("Hm.", "North."), name


@pytest.mark.parametrize(
    "architecture",
    [
        "DeepseekV32ForCausalLM",
        "DeepseekV4ForCausalLM",
        "DeepseekV41ForCausalLM",
        "KimiK3ForConditionalGeneration",
        "InklingForCausalLM",
    ],
)
def test_a_model_that_ships_no_template_chats_and_calls_with_no_flag(tmp_path, architecture):
    mode = re.sub("(?<=[a-z])(?=[A-Z])", "_", architecture.partition("For")[0]).lower()
    template_folder(tmp_path, small_template(mode))
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    model = load_model(ModelSource(str(tmp_path)))
    prompt = model.vocabulary.spell(model.encode(Chat((ASK,), TOOLS))).decode()
    assert "Plan it." in prompt and "plan_trip" in prompt
    assert read_back(model, "Hm.", "On it.", CALLS) == ("Hm.", "On it.", CALLS)
    assert read_back(model, "Hm.", "North.", []) == ("Hm.", "North.", [])
