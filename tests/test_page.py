"""The page, in a real browser. `BROWSER=firefox` takes Firefox, or `SCREENSHOTS=FOLDER` keeps pictures."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.api.scripted import WRITE, calling
from tests.support import vllm
from tests.support.commands import serve
from tests.support.models import SMOLLM2
from tests.support.scripted import Script, scripted_service
from tests.support.server import serving
from wholeturn.api import HttpOptions
from wholeturn.core.source import ModelSource
from wholeturn.model.loading import load_model

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LAPTOP, PHONE = {"width": 1366, "height": 650}, {"width": 390, "height": 700}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": WRITE}} for name in ("write", "shout")]


def launch(playwright):
    if os.environ.get("BROWSER") == "firefox":  # the system's own, which is driven over WebDriver BiDi
        # Playwright does not notice a page that comes back from Firefox's cache.
        preferences = {"browser.sessionhistory.max_total_viewers": 0, "browser.chrome.site_icons": False}
        program = shutil.which("firefox-esr") or shutil.which("firefox")
        return playwright.firefox.launch(
            channel="moz-firefox", executable_path=program, firefox_user_prefs=preferences
        )
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("run scripts/setup-browser, or put Chromium or Chrome on the PATH")
    return playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(request):
    """For one test only: while it lasts, Playwright holds this thread's event loop."""
    expect.set_options(timeout=int(os.environ.get("PAGE_TIMEOUT_MS", 120_000)))
    with sync_playwright() as playwright, launch(playwright) as browser:
        page, faults, hosts = browser.new_page(viewport=LAPTOP), [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: hosts.add(httpx.URL(request.url).host))
        yield page
        photograph(page, request.node.name)
        assert faults == [] and hosts - {""} == {"127.0.0.1"}


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def prompt_of(service):
    return service.model.vocabulary.spell(service.engine.jobs[-1].prompt).decode()


def snippet(page, title):
    page.get_by_text(title).press("Enter")
    return page.locator("details", has_text=title).locator("pre")


def send(page):
    page.get_by_label("Prompt", exact=True).press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("Finished with")
    return page.locator("#answer").text_content()


def test_the_examples_work_on_the_default_model(page, server_url):
    try_the_examples(page, server_url)


@pytest.mark.slow
@vllm.needs_vllm
def test_the_examples_work_on_vllm(page):
    words = SMOLLM2, *vllm.CPU_FLAGS, "--max-model-len", 1024
    with serve(*words, python=vllm.PYTHON, environment=vllm.REAL_WEIGHTS) as server:
        try_the_examples(page, server.url)


def try_the_examples(page, url):
    page.goto(url)
    expect(page.locator("#check")).to_contain_text('{"name":')
    assert json.loads(send(page)) == {"name": "Maria Lopez", "city": "Lisbon", "age": 34}
    expect(page.locator("#confidence th")).to_contain_text(["Value", "Confidence", "/name", "/city", "/age"])
    expect(page.locator("#confidence tr", has_text="/city")).to_contain_text('"Lisbon"')
    expect(page.locator("#sources mark")).to_have_text(["Maria Lopez", "Lisbon", "34"])
    photograph(page, "record")
    expect(page.locator("#rendered")).to_contain_text("<|im_start|>user")
    expect(page.locator("#closure")).to_be_hidden()
    page.locator("#tokens .token", has_text="bon").hover()
    expect(page.locator("#inspector")).to_contain_text("in /city")
    assert page.locator("#inspector tr").count() > 2
    page.locator("#tokens .token", has_text="Maria").click()
    page.locator("#tokens .token", has_text="bon").hover()
    expect(page.locator("#inspector")).to_contain_text("in /name")

    page.get_by_label("example").select_option(index=1)
    assert json.loads(send(page)) == {"sentiment": "positive"}
    expect(page.locator("#confidence")).to_contain_text('"negative"')

    page.get_by_label("example").select_option(label="A fact that the schema cannot hold")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#corrections")).to_contain_text(re.compile('For /mg the model meant "?1000'))
    expect(page.get_by_role("status")).to_contain_text("Declined")
    expect(page.locator("#answer")).to_have_class("failed")
    photograph(page, "declined")
    page.get_by_label("If a fact does not fit").select_option("force")
    assert json.loads(send(page))["mg"] <= 500
    expect(page.locator("#corrections")).to_contain_text("forced")

    page.get_by_label("example").select_option(label="A fact in another spelling")
    assert json.loads(send(page)) == {"city": "OSLO", "day": "2024-07-21"}
    expect(page.locator("#corrections")).to_contain_text("It was respelt")
    page.set_viewport_size({"width": 1240, "height": 860})
    photograph(page, "respelt")  # the manual's picture

    page.get_by_label("example").select_option(label="A budget that is too tight")
    assert json.loads(send(page)).keys() == {"story", "mood", "rating"}
    expect(page.locator("#closure")).to_contain_text("It cut /story short")
    expect(page.locator("#tokens .written").first).to_be_visible()

    page.get_by_label("example").select_option(label="A tool call")
    name, _, arguments = send(page).splitlines()[0].partition(" ")
    assert (name, json.loads(arguments)["city"]) == ("get_weather", "Paris")


def test_a_key_markup_the_keyboard_a_narrow_dark_screen_and_the_snippets(page, tmp_path):
    service = scripted_service(Script(json.dumps({"name": MARKUP, "city": "x" * 200, "age": 1})))
    with serving(service, HttpOptions(api_keys=("secret",))) as url:
        page.set_viewport_size({"width": 340, "height": 700})
        page.emulate_media(color_scheme="dark")
        page.goto(url)
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.locator("#key-error")).to_have_text("This server needs an API key.")
        page.keyboard.type("wrong")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("status")).to_have_text("Failed.")
        expect(page.locator("#key-error")).to_contain_text("does not accept")
        expect(page.locator("#key-error")).to_be_in_viewport()
        photograph(page, "wrong key")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_have_text("scripted")

        page.get_by_label("Prompt", exact=True).fill(prompt := 'It\'s $HOME `id` \\n "x"\nEND\né')
        page.get_by_label("Budget").fill("")
        assert json.loads(send(page))["name"] == MARKUP
        assert page.locator("section img, #answer b, #tokens b").count() == 0 and page.title() == "wholeturn"

        page.locator("#tokens [aria-selected=true]").focus()
        for key in ("Home", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator("#tokens .token").nth(1)).to_be_focused()
        expect(page.locator("#inspector")).to_contain_text("name")

        for title, run in {"as curl": ["sh"], "in Python": [sys.executable]}.items():
            expect(shown := snippet(page, title)).to_contain_text("VLLM_API_KEY")
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
            expect(page.locator(":focus")).to_have_text("Copied")
            assert page.evaluate("getSelection().toString()") == shown.text_content()
            service.engine.jobs.clear()
            printed = subprocess.check_output(
                run, input=shown.text_content().encode(), env=os.environ | {"VLLM_API_KEY": "secret"}
            )
            assert b'"confidence"' in printed and "secret" not in shown.text_content()
            assert prompt.encode() in service.model.vocabulary.spell(service.engine.jobs[0].prompt)

        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        if page.context.browser.browser_type.name == "chromium":  # Firefox cannot be told to be dark
            assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 23, 26)"

        page.get_by_label("JSON Schema").fill('{"type": "integer", "minimum": 2, "maximum": 1}')
        expect(page.locator("#check")).to_contain_text("This is refused")
        page.get_by_label("Answer with").select_option("text")
        Image.new("RGB", (8, 8)).save(tmp_path / "black.png")
        page.get_by_label("Image,").set_input_files(tmp_path / "black.png")
        expect(page.locator("#curl")).to_contain_text(
            base64.b64encode((tmp_path / "black.png").read_bytes()).decode()
        )
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("alert")).to_contain_text("image")  # this model does not see


def test_a_schema_goes_as_it_was_typed_and_a_typo_has_a_line(page):
    members = '"2024": {"enum": [1234567890123456789, 7]}, "2023": {"const": 1.10}, "toString": {}'
    schema = f'{{"properties": {{{members}}},\n"required": ["2024", "2023", "toString"]}}'
    answer = '{"2024": 1234567890123456789, "2023": 1.1, "toString": null}'
    with serving(service := scripted_service(Script(answer))) as url:
        page.goto(url)
        page.get_by_label("JSON Schema").fill(schema)
        assert send(page) == answer and members.replace("1.10", "1.1") in prompt_of(service)
        expect(page.locator("#confidence tr", has_text="/2024")).to_contain_text("1234567890123456789")
        for title in ("as curl", "in Python"):
            expect(shown := snippet(page, title)).to_contain_text("1.10")
            assert re.search(r'(?s)"2024".*1234567890123456789.*"2023".*"toString"', shown.text_content())

        for wrong, place in [
            (schema.replace('"2023",', '"2023"'), "line 2, column 29"),
            ("{'a': 1}", "line 1"),
        ]:
            page.get_by_label("JSON Schema").fill(wrong)
            expect(page.locator("#check")).to_contain_text(f"not valid JSON. See {place}")


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_conversation_goes_on_from_a_call_and_each_answer_is_in_view(page, screen):
    def script(prompt):
        if "Thanks" in prompt or "Heard it" in prompt:
            return Script("Welcome." if "Thanks" in prompt else "They heard.")
        return Script(calling("shout", text="hello"))

    with serving(service := scripted_service(script)) as url:
        page.set_viewport_size(screen)
        page.goto(url)
        page.get_by_label("System message").fill("Be loud.")
        page.get_by_label("Answer with").select_option("required")
        page.get_by_label("Tools").fill(json.dumps(TOOLS, indent=2))
        page.get_by_label("Answer with").select_option(label="a call to shout")
        expect(snippet(page, "as curl")).to_contain_text('"function": {"name": "shout"}')
        page.get_by_label("Image,").scroll_into_view_if_needed()
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer")).to_have_text('shout {"text": "hello"}')
        expect(page.locator("#answer")).to_be_in_viewport(ratio=1)
        photograph(page, f"call {screen['width']}")

        for label, reply, answer in [
            ("What shout", "Heard it", "They heard."),
            ("Your reply", "Thanks", "Welcome."),
        ]:
            page.get_by_label(label).fill(reply)
            page.get_by_role("button", name="Go on").click()
            expect(page.locator("#answer")).to_have_text(answer)
            expect(page.locator("#answer")).to_be_in_viewport(ratio=1)
        assert re.search(r"(?s)Be loud.*Maria.*hello.*Heard it.*They heard.*Thanks", prompt_of(service))

        page.get_by_label("Result of shout").fill("Silence")
        page.get_by_role("button", name="Remove message 5").click()
        page.get_by_role("button", name="Add a message").click()
        page.keyboard.type("Thanks anyway")
        assert send(page) == "Welcome." and re.search("(?s)Silence.*Thanks anyway", prompt_of(service))
        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]


def test_work_outlasts_an_example_a_reload_back_and_a_restart(page):
    prompt = page.get_by_label("Prompt", exact=True)
    with serving(scripted_service(Script("7"))) as url:
        page.goto(url)
        prompt.fill("My own words")
        page.get_by_label("JSON Schema").fill('{"type": "integer"}')
        page.get_by_label("example").select_option(label="A tool call")
        prompt.fill("Other words")
        page.reload()
        expect(prompt).to_have_value("Other words")
        page.get_by_label("example").select_option(label="Yours: My own words")
        page.goto("about:blank")
        page.go_back()
        expect(prompt).to_have_value("My own words")
        assert send(page) == "7"

    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    (other := scripted_service(Script("8")))._names = ("another",)
    with serving(other, port=urlsplit(url).port):
        assert send(page) == "8"
        expect(page.locator("#model")).to_have_text("another")


def test_the_check_agrees_with_send(page):
    dangling = {"type": "object", "properties": {"text": {"$ref": "#/$defs/gone"}}}
    tool = {"type": "function", "function": {"name": "write", "parameters": dangling}}
    with serving(scripted_service(Script(calling("write", text="a")))) as url:
        page.goto(url)
        for kind, box, typed, budget, words in [
            ("schema", "JSON Schema", WRITE, "2", "max_tokens is 2"),
            ("schema", "JSON Schema", dangling, "", "gone"),
            ("auto", "Tools", WRITE, "", "entry 1 is not a tool"),
        ]:
            page.get_by_label("Answer with").select_option(kind)
            page.get_by_label(box).fill(json.dumps(typed))
            page.get_by_label("Budget").fill(budget)
            expect(page.locator("#check .refused")).to_contain_text(words)
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_role("alert")).to_contain_text(words)

        page.get_by_label("Tools").fill(json.dumps(tool))
        expect(page.locator("#check")).to_contain_text(re.compile("can be served, but.*gone"))
        assert send(page) == 'write {"text": "a"}'


def test_reasoning_is_shown_apart_and_goes_back_with_its_turn(page, tmp_path):
    model = load_model(ModelSource(str(vllm.glm_folder(tmp_path))))
    service = scripted_service(
        Script('She is 34.</think>{"name": "Maria", "city": "Lisbon", "age": 34}'), model
    )
    with serving(service) as url:
        page.goto(url)
        send(page)
        expect(page.locator("#answer .reasoning")).to_contain_text(["She"])
        expect(page.locator("#confidence tr", has_text="/age")).to_contain_text("34")
        photograph(page, "reasoning")
        page.get_by_label("Your reply").fill("Again")
        page.get_by_role("button", name="Go on").click()
        expect(snippet(page, "as curl")).to_contain_text('"reasoning": "She is 34."')


def test_the_answer_streams_and_can_be_stopped(page):
    service = scripted_service(Script("Once upon a time there was more to come", fault="stall", at=6))
    with serving(service) as url:
        page.goto(url)
        page.get_by_label("Answer with").select_option("text")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer")).to_contain_text("Once upon a time")
        expect(page.locator("#answer .unsure").first).to_be_visible()
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("status")).to_have_text("Stopped.")


def test_only_the_files_need_no_key_and_the_page_can_be_turned_off():
    body = {"messages": [{"role": "user", "content": "Hi"}], "structured_outputs": {"regex": "a+b"}}
    with serving(scripted_service(isolated=True), HttpOptions(api_keys=("k",), root_path="/llm")) as url:
        assert httpx.get(url).headers["location"] == "/llm/page/"
        assert "default-src 'self'" in httpx.get(f"{url}/page/").headers["content-security-policy"]
        assert httpx.get(f"{url}/page/__init__.py", headers={"x-api-key": "k"}).status_code == 404
        assert httpx.post(f"{url}/page/check", json=body).status_code == 401
        report = httpx.post(f"{url}/page/check", json=body, headers={"x-api-key": "k"}, timeout=60).json()
        assert report["servable"] and report["parts"][0]["shortest"] == "ab"
    with serving(scripted_service(), HttpOptions(page=False)) as url:
        assert {httpx.get(url + path).status_code for path in ("/", "/page/", "/page/check")} == {404}
