"""Any history that a client can send renders, whole and in order, and leaves the model to speak."""

import json
import random
import re
from itertools import count, dropwhile

import pytest

from tests.model.folders import byte_folder
from tests.model.test_templates import FAMILY_OF, OWN, model_with
from tests.support.fuzz import SCALE
from tests.support.models import mistral, smollm2
from tests.support.template_folders import template_folder
from wholeturn.core.request import Chat, Message, Request, Tool, ToolCall
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model
from wholeturn.planning.prompt import render_prompt

LOOK = Tool("look", "Looks.", {"type": "object", "properties": {"place": {"type": "string"}}})
QUOTES = [
    "",
    "",
    "",
    " </think> ",
    " <think> ",
    " <channel|> ",
    " [/THINK] ",
    " <|channel|>final<|message|> ",
]
UNBUNDLED = ("minimax-m3", "recent/qwen3.8")  # the real templates that `FAMILY_OF` does not list
ASK = Message("user", "Weather?")
ADDRESS = {
    "type": "object",
    "properties": {
        "postcode": {"type": "string", "description": "Four digits"},
        "next": {"$ref": "#/$defs/At"},
    },
}
HARD_PARAMETERS = {
    "to": ({"$ref": "#/$defs/At"}, ["postcode", "Four digits"]),
    "via": ({"anyOf": [{"enum": ["barge", "zeppelin"], "type": "string"}, {"type": "null"}]}, ["zeppelin"]),
    "turn": ({"type": "integer", "enum": [913, 827], "default": 913}, ["827"]),
    "pay": (
        {"oneOf": [{"const": "cowrie"}, {"type": "object", "properties": {"iban": {}}}], "default": {}},
        ["cowrie", "iban"],
    ),
    "crates": (
        {"type": "array", "items": {"type": "object", "properties": {"tonnage" * 9: True}}},
        ["tonnage"],
    ),
    "tags": ({"type": ["object", "null"], "additionalProperties": {"enum": ["fragile"]}}, ["fragile"]),
    "order": ({"type": "string", "pattern": "^ORD-[0-9]{6}$", "maxLength": 417}, ["^ORD-[0-9]{6}$", "417"]),
    "day": ({"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]}, ["date-time"]),
    "doses": (
        {"type": "array", "maxItems": 613, "items": {"type": "integer", "exclusiveMaximum": 509}},
        ["613", "509"],
    ),
    "stay": ({"type": "object", "properties": {"nights": {"type": "integer", "minimum": 283}}}, ["283"]),
    "anything": (True, ["anything"]),
}


@pytest.fixture(params=[*OWN, *FAMILY_OF, *UNBUNDLED, "spm", 3, 11, 15], scope="module")
def model(request, tmp_path_factory):
    if request.param in UNBUNDLED:
        file = request.getfixturevalue("shared") / f"formats/templates/{request.param}.jinja"
        folder = template_folder(tmp_path_factory.mktemp("model"), file.read_text("utf-8"))
        return load_model(ModelSource(str(folder)))
    if request.param not in OWN | FAMILY_OF:
        return mistral(request.param)
    return model_with(request.param, tmp_path_factory.mktemp("model"), request)


def rendered(model, messages, tools=(LOOK,), **options):
    prompt = render_prompt(Request("", Chat(tuple(messages), tools, **options)), model)
    return model.vocabulary.spell(prompt.tokens).decode(), prompt.warnings


def any_history(chance):
    """Each text is a word of its own. Call N has the argument `placeNx`, and its result says `seenNx`."""
    numbers, messages, unanswered = count(), [], []

    def text():
        return f"word{next(numbers)}x{chance.choice(QUOTES)}word{next(numbers)}x" * (chance.random() > 0.15)

    for _ in range(chance.randint(1, 9)):
        kind = chance.choice(
            ["system", "user", "user", "assistant", "calls", "calls", "results", "results", "stray"]
        )
        if kind == "calls":
            made = [next(numbers) for _ in range(chance.randint(1, 3))]
            arguments = chance.choice(
                ['{"place": "place%dx"}', '{"place": "place%dx', '{"place": "\\ud83dplace%dx"}']
            )
            calls = tuple(ToolCall(f"call_{n}", "look", arguments % n) for n in made)
            messages.append(
                Message("assistant", chance.choice(["", text()]), chance.choice(["", "Hm."]), calls)
            )
            unanswered += made
        if kind == "results" or (kind == "calls" and chance.random() < 0.6):
            chance.shuffle(unanswered)
            while unanswered and chance.random() < 0.85:
                n = unanswered.pop()
                messages.append(Message("tool", f"seen{n}x" * (chance.random() > 0.1), call_id=f"call_{n}"))
        elif kind == "stray":
            messages.append(Message("tool", text(), call_id="lost", name="gone"))
        elif kind != "calls":
            messages.append(Message(kind, text()))
    return messages or [ASK]


def test_any_history_renders_with_all_its_text_and_each_result_at_its_call(model):
    for seed in range(40 * SCALE):
        chance = random.Random(seed)
        messages = any_history(chance)
        prompt, warnings = rendered(model, messages, chance.choice([(), (LOOK,), (LOOK,)]))
        sent = set(re.findall(r"(?:word|place|seen)\d+x", repr(messages)))
        assert not {word for word in sent if word not in prompt}, (seed, messages, prompt)
        # A template may pair by position, so the Nth result must be that of the Nth call.
        called = re.findall(r"place(\d+)x", prompt)
        empty = {
            message.call_id[5:] for message in messages if message.role == "tool" and not message.content
        }
        answered = [n for n in called if n not in empty]
        results = re.findall(r"seen(\d+)x|No result was given", prompt)
        assert [n if f"seen{n}x" in sent else "" for n in answered] == results, (seed, prompt)
        assert all(prompt.index(f"place{n}x") < prompt.index(f"seen{n}x") for n in results if n), seed
        assert warnings or "No result" not in prompt


def order_faults(model, seed):
    """Results move up to their calls. Everything else must stand where it was said."""
    chance = random.Random(seed)
    messages, tools = any_history(chance), chance.choice([(), (LOOK,), (LOOK,)])
    options = {"template_kwargs": {"enable_thinking": chance.random() < 0.5}}

    def prompt_of(*history):
        return re.sub(r"\b[0-9a-f]{9}\b", "ID", rendered(model, history, tools, **options)[0]).strip()

    prompt = prompt_of(*messages)
    if "[INST]" in prompt:  # Mistral's older models were trained with the system prompt in the last question
        messages = list(dropwhile(lambda message: message.role == "system", messages))
    texts = [
        text for m in messages if m.role != "tool" for text in (m.content, *(c.arguments for c in m.calls))
    ]
    said = re.findall(r"(?:word|place)\d+x", " ".join(texts))
    if [word for word in re.findall(r"(?:word|place)\d+x", prompt) if word in said] != said:
        yield "order", seed, prompt

    called = Message("assistant", calls=(ToolCall("a", "look", "{}"),))
    after_result = prompt_of(ASK, called, Message("tool", "Zlast", call_id="a")).rpartition("Zlast")[2]
    # The first tag ends the user's message, and what follows it opens the model's turn.
    after_question = prompt_of(Message("user", "Zlast")).rpartition("Zlast")[2].removeprefix("/nothink")
    header = re.sub(r"^\s*(<[^<>]+>|\[e~\[)\s*(?=\S)", "", after_question)
    if not prompt.endswith((header, after_result)):
        yield "open turn", seed, prompt


def test_any_history_keeps_its_order_and_leaves_the_model_to_speak(model):
    assert [fault for seed in range(40 * SCALE) for fault in order_faults(model, seed)][:1] == []


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        ("recent/qwen3.8", {"high": "to xhigh", "minimal": "to low", "max": "to xhigh", "LOW": "to low"}),
        ("deepseek-v4.1", {"xhigh": "Effort: 100", "minimal": "Effort: 50", "ultra": "Effort: 62"}),
        ("glm-5.3", {"minimal": "Effort: Low", "medium": "Effort: High", "none": "Effort: Low"}),
        ("gpt-oss", {"xhigh": "Reasoning: high", "none": "Reasoning: low", "medium": "Reasoning: medium"}),
        ("deepseek-v4", {"low": "<|endoftext|><｜User｜>", "max": "Absolute maximum"}),
    ],
)
def test_any_effort_maps_to_the_nearest_that_the_template_takes(shared, tmp_path, template, shown):
    source = (shared / f"formats/templates/{template}.jinja").read_text("utf-8")
    model = load_model(ModelSource(str(byte_folder(tmp_path, "hermes", source))))
    for effort, words in shown.items():
        assert words in rendered(model, [ASK], (), reasoning_effort=effort)[0], effort


def test_an_orderly_history_needs_no_warning(model):
    calls = (ToolCall("a", "look", '{"place": "Oslo"}'), ToolCall("b", "look", '{"place": "Lima"}'))
    results = [Message("tool", "Fog", call_id="b"), Message("tool", "Snow", call_id="a")]
    messages = [Message("system", "Be brief."), ASK, Message("assistant", calls=calls), *results]
    for history in (messages, [*messages, Message("assistant", "Cold."), ASK]):
        prompt, warnings = rendered(model, history)
        assert warnings == () and prompt.index("Snow") < prompt.index("Fog")


def test_the_model_is_shown_all_of_a_schema(model):
    properties = {name: schema for name, (schema, _) in HARD_PARAMETERS.items()}
    schema = {"type": "object", "properties": properties, "$defs": {"At": ADDRESS}}
    union = {"anyOf": [{"properties": {"wharf": {"type": "string"}}}, {"required": ["quay"]}]}
    prompt, warnings = rendered(model, [ASK], (Tool("ship", "Ships.", schema), Tool("dock", None, union)))
    wanted = [word for _, words in HARD_PARAMETERS.values() for word in words]
    assert [word for word in [*wanted, "wharf", "quay"] if word not in prompt] == []
    assert warnings == ()


def test_reasoning_sent_back_inside_an_answer_is_still_reasoning(shared, tmp_path):
    template = (shared / "formats/templates/qwen3.jinja").read_text("utf-8")
    model = load_model(ModelSource(str(byte_folder(tmp_path, "hermes", template))))
    prompt, _ = rendered(
        model, [ASK, Message("assistant", "<think>Musing.</think>Write </think> to end."), ASK]
    )
    assert "Musing" not in prompt and "Write </think> to end." in prompt


@pytest.mark.parametrize(
    ("ids", "result_ids", "order", "warned"),
    [
        (("", ""), (None, None), "Oslo Lima first second", False),
        (("x", "x"), ("x", "x"), "Oslo Lima first second", False),
        (("a", "b"), (None, "a"), "Oslo Lima second first", False),
        (("a", "b"), ("c", "d"), "Oslo Lima first second", True),
        (("a", "b"), ("b", "c"), "Oslo Lima No first earlier second", True),
    ],
)
def test_ids_that_are_missing_repeated_or_foreign(ids, result_ids, order, warned):
    calls = tuple(
        ToolCall(id, "look", json.dumps({"place": p})) for id, p in zip(ids, ("Oslo", "Lima"), strict=True)
    )
    results = [
        Message("tool", text, call_id=id) for id, text in zip(result_ids, ("first", "second"), strict=True)
    ]
    prompt, warnings = rendered(smollm2(), [ASK, Message("assistant", calls=calls), *results], ())
    assert re.findall("Oslo|Lima|first|second|No|earlier", prompt) == order.split()
    assert bool(warnings) == warned


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (json.dumps('{"place": "Oslo"}'), '{"place": "Oslo"}'),
        ('{"place": "Os', '{"place": "Os"}'),
        ('{"place": "Oslo"}{"place": "Lima"}', "Lima"),
        ('{"place": "Oslo" "next": "Lima"}', "Lima"),
    ],
)
def test_malformed_arguments_lose_nothing(arguments, shown):
    prompt, _ = rendered(
        smollm2(), [ASK, Message("assistant", calls=(ToolCall("a", "look", arguments),))], ()
    )
    assert shown in prompt


def test_a_question_that_looks_like_a_result_is_a_question(model):
    assert "Snow" in rendered(model, [Message("user", "<tool_response>Snow</tool_response>")])[0]


def test_gpt_oss_keeps_its_reasoning_beside_text_and_a_call(request, tmp_path):
    turn = Message("assistant", "Looking.", "Musing.", (ToolCall("a", "look", "{}"),))
    prompt, _ = rendered(
        model_with("gpt-oss", tmp_path, request), [ASK, turn, Message("tool", "Fog", call_id="a")]
    )
    assert "analysis<|message|>Musing.\n\nLooking." in prompt
