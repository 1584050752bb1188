"""The page, in a real browser."""

import base64
import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.scripted import Script, scripted_service
from tests.support.server import serving
from wholeturn.api import HttpOptions

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    """For one test only: while it lasts, Playwright holds this thread's event loop."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("run scripts/setup-browser, or put Chromium or Chrome on the PATH")
    expect.set_options(timeout=120_000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=QUIET) as browser,
    ):
        page, faults, hosts = browser.new_page(), [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: hosts.add(httpx.URL(request.url).host))
        yield page
        assert faults == [] and hosts - {""} == {"127.0.0.1"}


def send(page):
    page.get_by_label("Prompt").press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("Finished with")
    return page.locator("#answer").text_content()


def test_the_examples_work_on_the_default_model(page, server_url):
    page.goto(server_url)
    expect(page.locator("#check")).to_contain_text('{"name":')
    assert json.loads(send(page)) == {"name": "Maria Lopez", "city": "Lisbon", "age": 34}
    expect(page.locator("#confidence th")).to_contain_text(["/name", "/city", "/age"])
    expect(page.locator("#rendered")).to_contain_text("<|im_start|>user")
    expect(page.locator("#closure")).to_be_hidden()
    page.locator("#tokens .token", has_text="bon").hover()
    expect(page.locator("#inspector")).to_contain_text("in /city")
    assert page.locator("#inspector tr").count() > 1

    page.get_by_label("example").select_option(index=1)
    assert json.loads(send(page)) == {"sentiment": "positive"}
    expect(page.locator("#confidence")).to_contain_text('"negative"')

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
        page.keyboard.type("secret")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).to_have_text("scripted")

        page.get_by_label("Prompt").fill(prompt := 'It\'s $HOME `id` \\n "x"\nEND\né')
        page.get_by_label("Budget").fill("")
        assert json.loads(send(page))["name"] == MARKUP
        assert page.locator("section img, #answer b, #tokens b").count() == 0 and page.title() == "wholeturn"

        page.locator("#answer").focus()
        for key in ("Tab", "Home", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator("#tokens .token").nth(1)).to_be_focused()
        expect(page.locator("#inspector")).to_contain_text("name")

        for title, run in {"as curl": ["sh"], "in Python": [sys.executable]}.items():
            page.get_by_text(title).press("Enter")
            snippet = page.locator("details", has_text=title).locator("pre")
            expect(snippet).to_contain_text("VLLM_API_KEY")
            service.engine.jobs.clear()
            printed = subprocess.check_output(
                run, input=snippet.text_content().encode(), env=os.environ | {"VLLM_API_KEY": "secret"}
            )
            assert b'"confidence"' in printed and "secret" not in snippet.text_content()
            assert prompt.encode() in service.model.vocabulary.spell(service.engine.jobs[0].prompt)

        assert page.evaluate("document.documentElement.scrollWidth") <= 340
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
