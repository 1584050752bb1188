"""Where images stand in the prompt, what they count for, and what happens past a limit."""

import io
import json

import pytest
from PIL import Image

import wholeturn
from tests.support.images import CHAT, MESSAGES, RESPONSES, part, saved, user
from tests.support.models import mistral_folder, smollm2, smolvlm, stand_in_folder
from tests.support.scripted import IMAGE_TOKENS, scripted_service
from wholeturn.assembly.flags import from_command_line
from wholeturn.assembly.settings import read_settings
from wholeturn.core.errors import SetupError
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model

RED, BLUE, LIME = map(saved, ("red", "blue", "lime"))
ANSWER = {"role": "assistant", "content": "Nice."}
COLOURS = {(255, 0, 0): "red", (0, 0, 255): "blue", (0, 255, 0): "lime"}


def prompt_of(http):
    """The last prompt, with each image's tokens replaced by its colour."""
    job, spell = http.engine.jobs[-1], http.engine.model.vocabulary.spell
    text, read = "", 0
    for image in job.images:
        assert job.prompt[image.start : image.end] == (image.placeholder,) * IMAGE_TOKENS
        colour = COLOURS[Image.open(io.BytesIO(image.file.data)).getpixel((0, 0))]
        text += f"{spell(job.prompt[read : image.start]).decode()}({colour})"
        read = image.end
    return text + spell(job.prompt[read:]).decode()


def after_a_call(path, *parts):
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        return [user("Go."), call, {"type": "function_call_output", "call_id": "a", "output": parts}]
    if path == MESSAGES:
        call = {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
        }
        return [user("Go."), call, user({"type": "tool_result", "tool_use_id": "a", "content": parts})]
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": parts}
    return [user("Go."), {"role": "assistant", "tool_calls": [call]}, result]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_images_keep_their_places_in_messages_and_results(seeing, path):
    field = "input" if path == RESPONSES else "messages"
    async with seeing() as http:
        await http.ask(path, **{field: [user("One", part(RED, path), "two", part(BLUE, path), "end")]})
        assert "User: One(red)two(blue)end<end_of_utterance>" in prompt_of(http)
        await http.ask(path, **{field: after_a_call(path, "Shot:", part(LIME, path))})
        assert "Shot:(lime)" in prompt_of(http)


async def test_counts_and_the_context_check_take_in_the_expanded_prompt(seeing):
    body = {"messages": [user(part(RED), "Hm?")]}
    async with seeing(context_tokens=IMAGE_TOKENS + 20) as http:
        used = (await http.ask(CHAT, **body, n=2)).json()["usage"]["prompt_tokens"]
        counted = (await http.ask(f"{MESSAGES}/count_tokens", **body)).json()["input_tokens"]
        tokens = (await http.ask("/tokenize", **body)).json()["tokens"]
        full = await http.ask(CHAT, messages=[user(part(RED), part(BLUE))])
    job = http.engine.jobs[-1]
    assert (tuple(tokens), counted, used + job.max_new_tokens) == (job.prompt, used, IMAGE_TOKENS + 20)
    assert used > IMAGE_TOKENS and full.json()["error"]["code"] == "context_length_exceeded"


async def test_beside_an_image_a_schema_is_shown_only_if_it_describes_something(seeing):
    async with seeing() as http:
        for schema in ({"enum": ["red"]}, {"enum": ["red"], "description": "The wall's colour"}):
            await http.ask(CHAT, messages=[user(part(RED))], structured_outputs={"json": schema})
            assert ("JSON Schema" in prompt_of(http)) == ("description" in schema)


async def test_text_that_spells_the_placeholder_stays_text(seeing):
    async with seeing() as http:
        await http.ask(CHAT, messages=[user("<image><fake_token_around_image>", part(RED), "<image>")])
    assert "<image><fake_token_around_image>(red)<image>" in prompt_of(http)
    assert http.engine.jobs[-1].prompt.count(smolvlm().image_placeholder) == IMAGE_TOKENS


async def test_an_image_is_known_by_its_bytes_and_prepared_once(seeing):
    async with seeing() as http:
        history = [user(part(RED) | {"uuid": "same"})]
        await http.ask(CHAT, messages=history)
        await http.ask(CHAT, messages=[*history, ANSWER, user(part(BLUE) | {"uuid": "same"})])
    assert len(http.engine.expanded) == 2 and "(red)" in prompt_of(http) and "(blue)" in prompt_of(http)


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"media": {"limit_mm_per_prompt": {"image": 2}}}, "--limit-mm-per-prompt"),
        ({"image_cache_bytes": 2 * (8 * IMAGE_TOKENS + 250)}, "--image-cache-bytes"),
    ],
)
async def test_past_a_limit_new_images_are_refused_and_old_ones_give_way(seeing, options, flag):
    async with seeing(**options) as http:
        error = (await http.ask(CHAT, messages=[user(part(RED), part(BLUE), part(LIME))])).json()["error"]
        later = await http.ask(CHAT, messages=[user(part(RED), part(BLUE)), ANSWER, user(part(LIME))])
    assert flag in error["message"] and error["param"].startswith("messages[0].content[")
    assert flag in later.json()["warnings"][0]
    assert "[An image was here, but it cannot be shown.](blue)" in prompt_of(http)
    assert "(lime)" in prompt_of(http)


async def test_a_broken_image_in_the_history_does_not_end_the_session(seeing):
    async with seeing() as http:
        new = await http.ask(CHAT, messages=[user("Hm", part(RED[:60]))])
        old = await http.ask(CHAT, messages=after_a_call(CHAT, part(RED[:60]), part(BLUE)))
    assert new.json()["error"]["message"].startswith("messages[0].content[1]: the image is damaged")
    assert "messages[2].content[0]" in old.json()["warnings"][0] and "(blue)" in prompt_of(http)


@pytest.mark.parametrize("kind", ["input_audio", "video_url"])
async def test_audio_and_video_are_refused_by_name(seeing, kind):
    async with seeing() as http:
        answer = await http.ask(CHAT, messages=[user({"type": kind, kind: {}})])
    assert answer.status_code == 400 and kind in answer.json()["error"]["message"]


async def test_mistral_common_places_images_without_opening_any(seeing, tmp_path):
    model = load_model(ModelSource(str(mistral_folder(tmp_path, 3, sees=True))))
    async with seeing(model=model) as http:
        await http.ask(CHAT, messages=[user("[IMG]", part(RED), "and", part(BLUE))], max_tokens=1)
        assert prompt_of(http) == "<s>[INST][IMG](red)and(blue)[/INST]"
        await http.ask(CHAT, messages=after_a_call(CHAT, part(LIME)), max_tokens=1)
        assert "(lime)" in prompt_of(http).partition("[/TOOL_RESULTS]")[2]


@pytest.mark.parametrize(
    ("template", "family", "marks"),
    [
        ("qwen3.5", "qwen3_xml", ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")),
        ("gemma-4", "gemma4", ("", "<|image|>", "")),
    ],
)
async def test_real_templates_place_images(seeing, shared, tmp_path, template, family, marks):
    source = min((shared / "formats/templates").glob(f"{template}*")).read_text(encoding="utf-8")
    folder = stand_in_folder(tmp_path, family, source, [mark for mark in marks if mark])
    text_only = load_model(ModelSource(str(folder)))
    assert text_only.image_placeholder is None
    sight = {"vision_config": {"depth": 1}, "image_token_id": text_only.vocabulary.control[marks[1]]}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | sight))
    async with seeing(model=load_model(ModelSource(str(folder)))) as http:
        await http.ask(CHAT, messages=[user(part(RED)), *after_a_call(CHAT, part(BLUE))], max_tokens=1)
    assert all(f"{marks[0]}({colour}){marks[2]}" in prompt_of(http) for colour in ("red", "blue"))


async def test_a_model_that_reads_only_text_says_so(seeing):
    for options, said in (
        ({"model": smollm2()}, "text only"),
        ({"media": {"language_model_only": True}}, "no images"),
    ):
        async with seeing(**options) as http:
            assert said in (await http.ask(CHAT, messages=[user(part(RED))])).json()["error"]["message"]


def test_the_library_takes_a_path_bytes_or_an_image_of_any_format(tmp_path):
    (file := tmp_path / "scan.png").write_bytes(saved("red", "GIF"))
    cmyk = Image.new("CMYK", (8, 8), (255, 0, 255, 0))
    service = scripted_service(model=smolvlm())
    with wholeturn.LLM(service) as llm:
        llm.ask([file, "then", saved("blue", "WEBP", lossless=True), cmyk])
        with pytest.raises(wholeturn.RequestError, match="not a PNG"):
            llm.ask([b"text", "What is this?"])
    assert "(red)then(blue)(lime)" in prompt_of(service)


def test_the_flags_are_vllms(tmp_path):
    def media(words):
        return read_settings(from_command_line(["M", "--upstream", "unix:x", *words.split()])).media

    given = media("--limit-mm-per-prompt.image 3 --allowed-media-domains a.test b.test")
    assert (given.max_images, given.allowed_media_domains) == (3, ("a.test", "b.test"))
    assert media('--limit-mm-per-prompt {"image":{"count":2},"video":0}').max_images == 2
    for wrong in (
        "--allowed-media-domains https://a.test/",
        f"--allowed-local-media-path {tmp_path}/no",
        "--limit-mm-per-prompt.image many",
    ):
        with pytest.raises(SetupError, match=wrong[:18]):
            media(wrong)
