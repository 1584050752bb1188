"""Nothing is fetched or opened unless the operator allows it. The only server is the test's own."""

import asyncio
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.images import CHAT, MESSAGES, part, saved, user

HERE = {"allowed_media_domains": ("127.0.0.1",)}


@pytest.fixture
async def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    async def answer(request):
        server.asked.append(name := request.match_info["name"])
        server.sent = request.raw_path
        if name == "redirect":
            raise web.HTTPFound(request.query.get("to", "/redirect"))
        if name in ("endless", "slow"):
            await (response := web.StreamResponse()).prepare(request)
            while True:
                await response.write(b"x" * (4096 if name == "endless" else 1))
                await asyncio.sleep(0.001)
        if name == "missing":
            raise web.HTTPNotFound
        return web.Response(body=saved(server.colour))

    (app := web.Application()).router.add_get("/{name}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        server.asked, server.colour, server.url = [], "red", f"http://127.0.0.1:{server.port}"
        yield server


async def refusal(http, url):
    answer = await http.ask(CHAT, messages=[user("Look", part(url))])
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "messages[0].content[1]")
    return answer.json()["error"]["message"]


async def test_by_default_nothing_is_fetched_or_opened(seeing, host, tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved())
    async with seeing() as http:
        assert "--allowed-media-domains" in await refusal(http, f"{host.url}/a")
        assert "--allowed-local-media-path" in await refusal(http, file.as_uri())
        assert "should be a URL" in await refusal(http, str(file))
    assert host.asked == []


async def test_an_allowed_url_is_fetched_anew_and_the_engine_gets_bytes(seeing, host):
    async with seeing(HERE) as http:
        for host.colour in ("red", "blue", "red"):
            await http.ask(MESSAGES, messages=[user(part(f"{host.url}/redirect?to=/a", MESSAGES))])
    first, second, third = (job.images[0].file for job in http.engine.jobs)
    assert first == third != second and first.data.startswith(b"\x89PNG")


async def test_a_signed_url_is_sent_as_it_was_written(seeing, host):
    async with seeing(HERE) as http:
        for written, sent in [
            ("/a%2Cb?key=x%2Fy%3D", "/a%2Cb?key=x%2Fy%3D"),
            ("/my café", "/my%20caf%C3%A9"),
        ]:
            assert (await http.ask(CHAT, messages=[user(part(host.url + written))])).status_code == 200
            assert host.sent == sent
        assert "could not be fetched" in await refusal(http, "http://127.0.0.1:99999/a")


async def test_each_redirect_is_checked_again(seeing, host, tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved())
    by_another_name = f"localhost:{host.port}/secret"
    async with seeing(HERE | {"allowed_local_media_path": str(tmp_path)}) as http:
        assert "redirects to 'localhost'" in await refusal(
            http, f"{host.url}/redirect?to=http://{by_another_name}"
        )
        assert "is at 'localhost'" in await refusal(http, f"http://127.0.0.1@{by_another_name}")
        assert "may not fetch" in await refusal(http, f"{host.url}/redirect?to={file.as_uri()}")
        assert "more than 5 times" in await refusal(http, f"{host.url}/redirect")
    assert set(host.asked) == {"redirect"}


async def test_a_download_is_bounded_in_size_and_time(seeing, host):
    async with seeing(HERE, max_image_bytes=10_000, image_fetch_timeout_s=1) as http:
        assert "--max-image-bytes" in await refusal(http, f"{host.url}/endless")
        assert "--image-fetch-timeout-s" in await refusal(http, f"{host.url}/slow")
        said = await refusal(http, f"{host.url}/missing?signature=hush")
    assert "status 404" in said and "hush" not in said


async def test_only_plain_files_inside_the_allowed_folder_are_opened(seeing, tmp_path):
    (folder := tmp_path / "open").mkdir()
    (outside := tmp_path / "open.png").write_bytes(saved())
    (inside := folder / "my café.png").write_bytes(saved())
    (folder / "link.png").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    async with seeing({"allowed_local_media_path": str(folder)}) as http:
        assert (await http.ask(CHAT, messages=[user(part(inside.as_uri()))])).status_code == 200
        for name in ("../open.png", "%2e%2e/open.png", "link.png", "../absent.png"):
            assert "may not open" in await refusal(http, f"{folder.as_uri()}/{name}")
        assert "not a plain file" in await refusal(http, f"{folder.as_uri()}/pipe")
        assert "No such file" in await refusal(http, f"{folder.as_uri()}/absent.png")
