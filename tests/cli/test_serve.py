"""`wholeturn serve`: its flags, its port, and how it stops."""

import json
import shlex
import signal
import socket
import ssl
import subprocess
from dataclasses import fields

import httpx
import pytest

from tests.support.commands import serve, status_of, wait_for
from tests.support.models import SMOLLM2
from wholeturn.assembly import build_service, choosing
from wholeturn.assembly.flags import from_command_line, from_keywords
from wholeturn.assembly.groups import ListenFlags
from wholeturn.assembly.settings import read_settings, take_app_flags, take_http_options
from wholeturn.assembly.values import take
from wholeturn.cli import main
from wholeturn.core.errors import SetupError
from wholeturn.core.limits import Limits
from wholeturn.core.source import ModelSource
from wholeturn.engines.http import Upstream
from wholeturn.engines.local import LocalOptions
from wholeturn.engines.vllm import VllmLaunch


@pytest.fixture(autouse=True)
def vllm_is_installed_but_has_no_gpu(monkeypatch):
    monkeypatch.setattr(choosing, "find_spec", lambda _: object())
    monkeypatch.setattr(choosing, "_vllm_can_run", lambda: False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def read(line):
    options = from_command_line(shlex.split(line))
    app, listen = take_app_flags(options), take(options, ListenFlags)
    return read_settings(options), app, listen


def sent_to_vllm(line):
    return shlex.join(read(f"--engine vllm {line}")[0].engine.arguments)


@pytest.mark.parametrize(
    "line",
    [
        "M --tensor-parallel-size 2 --enforce-eager",
        "--tensor-parallel-size 2 --enforce-eager M",
        "--tensor_parallel_size=2 M --enforce_eager",
        "-tp 2 --model M --enforce-eager",
        "-tp=2 --model=M --enforce-eager=true",
        "-tp 4 -tp 2 --enforce-eager -- M",
    ],
)
def test_flags_are_read_as_vllm_users_write_them(line):
    assert sent_to_vllm(line) == "M --tensor-parallel-size 2 --enforce-eager"


@pytest.mark.parametrize(
    "flags",
    [
        """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""",
        "--speculative-config.num_speculative_tokens 3 -cc.mode 3 -O3",
        "--no-enable-prefix-caching --gpu-memory-utilization 0.9 --max-model-len 128K",
        "--enable-lora --lora-modules a=/x b=/y --a-flag-from-the-future 7",
        "--max-model-len=-1",
    ],
)
def test_engine_flags_pass_through_unchanged(flags):
    assert sent_to_vllm(f"M {flags}") == f"M {flags}"


def test_the_reported_mistral_command():
    line = (
        "--tensor-parallel-size 2 --enable-auto-tool-choice --tool-call-parser mistral "
        "--reasoning-parser mistral --disable-log-stats --disable-uvicorn-access-log M"
    )
    assert sent_to_vllm(line) == "M --tensor-parallel-size 2 --disable-log-stats"
    with pytest.raises(SetupError, match="embedded engine cannot honour --tensor-parallel-size"):
        read(line)


def test_model_flags_reach_both_sides_and_template_flags_only_ours():
    both = (
        "--served-model-name a b --revision r --download-dir d --trust-remote-code --tokenizer t "
        "--tokenizer-revision tr --tokenizer-mode hf --generation-config vllm"
    )
    ours = (
        "--chat-template c --default-chat-template-kwargs.a.b false --tool-call-parser p "
        "--reasoning-parser q --override-generation-config.top_k 5"
    )
    assert sent_to_vllm(f"M {both} {ours}") == f"""M {both} --override-generation-config '{{"top_k": 5}}'"""
    assert read(f"M {both} {ours}")[0].source == ModelSource(
        "M", "r", "d", True, "t", "tr", "hf", "c", {"a": {"b": False}}, "vllm", {"top_k": 5}, "p", "q"
    )


def test_http_flags_never_reach_vllm(monkeypatch):
    line = (
        "M --host ::1 --port 1 --api_key a 123 --ssl-keyfile k --ssl-certfile c --root-path /r --uds u "
        """--allowed-origins '["https://a.example"]' --enable-uvicorn-access-log --hf-token t"""
    )
    assert sent_to_vllm(line) == "M"
    monkeypatch.setenv("VLLM_API_KEY", "from the environment")
    _, app, listen = read(line)
    assert (app.api_key, app.allowed_origins, listen.port) == (("a", "123"), ("https://a.example",), 1)
    assert read("M")[1].api_key == ("from the environment",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M --engine vllm --api-k secret", "write --api-k in full"),
        ("M --engine vllm --api=secret", "may mean --api-key"),
        ("M --engine vllm --ssl_key k", "may mean --ssl-keyfile"),
        ("M --engine vllm --hos 0.0.0.0", "may mean --host"),
        ("M --engine vllm --conf c.yaml", "may mean --config"),
        ("M --engine vllm --scheduler-cl x", "in full"),
        ("M --engine vllm --api-key.x secret", "--api-key: "),
        ("M --engine vllm --middleware auth.check", "--middleware is not supported"),
        ("M --engine vllm --scheduler-cls x", "--scheduler-cls is not supported"),
        ("M --engine vllm --enable-ssl-refresh", "--enable-ssl-refresh is not supported"),
        ("M --api-key ''", "--api-key is empty"),
        ("M --api-key --port 1", "--api-key needs a value"),
        ("--api-key secret M", "give the model first"),
        ("M --port", "--port needs a value"),
        ("M --port 70000", "--port '70000'"),
        ("M N", "give one model"),
        ("", "give a model"),
        ("M --on-limit never", "'report', 'accept' or 'truncate'"),
        ("M --default-chat-template-kwargs {oops", "takes a JSON object"),
        ("M --speculative-config {} --kv-cache-dtype fp8", "--speculative-config, --kv-cache-dtype"),
        ("M --max-num-seqs 0", "--max-num-seqs must be at least 1"),
        ("M --config missing.yaml", "cannot read --config"),
        ("M --upstream localhost:1 -tp 2", "give --tensor-parallel-size to that server"),
        ("M --upstream localhost:1/?key=secret", "--upstream takes"),
        ("M --upstream localhost:1 --upstream-api-key 'sec\nret'", "cannot stand in a header"),
        ("m.gguf --engine local", "does not read GGUF"),
        ("M --engine llama", "needs a GGUF file"),
        ("M -asc 0", "--api-server-count"),
        ("M --upstream ftp://localhost", "--upstream takes"),
        ("M --upstream localhost:port", "--upstream takes"),
        ("M --upstream localhost:1 --engine local", "cannot go with"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, message):
    with pytest.raises(SetupError) as refusal:
        read(line)
    assert message in str(refusal.value) and "secret" not in str(refusal.value)


@pytest.mark.parametrize("limit", [field.name for field in fields(Limits)])
def test_every_limit_is_a_flag_and_positive(limit):
    assert getattr(read(f"M --{limit} 7")[0].limits, limit) == 7
    for value in ("-0.5" if limit == "unready_s" else "0", "-1", "nan", "inf", "many"):
        with pytest.raises(SetupError, match=limit.replace("_", "-")):
            read(f"M --{limit} {value}")


def test_the_embedded_engine_takes_vllms_spellings():
    line = "M --max-model-len 2K --max-num-seqs 4 --dtype half --no-enable-prefix-caching --no-drafts -tp 1"
    wanted = LocalOptions(2048, 4, dtype="half", enable_prefix_caching=False, drafts=False)
    assert read(f"{line} --enforce-eager --disable-log-stats")[0].engine == wanted


def test_vllm_is_the_default_where_it_can_run(monkeypatch):
    monkeypatch.setattr(choosing, "_vllm_can_run", lambda: True)
    assert read("M --max-num-seqs 8 -dp 2")[0].engine == VllmLaunch(
        ("M", "--max-num-seqs", "8", "--data-parallel-size", "2"), 16
    )
    assert read("M --engine local")[0].engine == LocalOptions()


@pytest.mark.parametrize("url", ["localhost:1", "http://localhost:1/", "http://localhost:1/v1/"])
def test_an_upstream_may_be_written_as_clients_write_it(url):
    assert read(f"M --upstream {url} --upstream-api-key k")[0].engine == (
        Upstream("http://localhost:1", "k"),
    )


def test_upstreams_add_up():
    upstreams = read("--upstream a:1 --upstream=b:1,c:1 --upstream a:1 M")[0].engine
    assert [each.url for each in upstreams] == ["http://a:1", "http://b:1", "http://c:1"]


def test_llama_servers_sampling_flags_become_defaults_or_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "llama-server").touch(0o700)
    settings = read("m.gguf --temp 0 --top-k 1 -n 50 --repeat-penalty 1.1")[0]
    wanted = {"temperature": 0, "top_k": 1, "max_new_tokens": 50, "repetition_penalty": 1.1}
    assert (settings.source.generation_overrides, settings.engine.arguments) == (wanted, ())
    with pytest.raises(SetupError, match="--mirostat is not supported"):
        read("m.gguf --mirostat 2")


def test_llama_servers_flags_for_the_prompt_and_the_name_take_effect_or_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "llama-server").touch(0o700)
    words = (
        """-a one,two --chat-template-file t.jinja --chat-template-kwargs '{"a": 1}' --reasoning-budget 0"""
    )
    settings = read(f"m.gguf {words}")[0]
    assert (settings.names, settings.engine.arguments) == (("one", "two", "m.gguf"), ())
    assert settings.source.chat_template == "t.jinja"
    assert settings.source.template_kwargs == {"a": 1, "enable_thinking": False}
    for flag in ("--reasoning-budget", "--api-key-file", "--ssl-cert-file", "-r"):
        with pytest.raises(SetupError, match=f"{flag} is not supported"):
            read(f"m.gguf {flag} 9")


def test_a_config_file_with_the_fixed_layout_still_opens(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("model: M\njson_layout: fixed\n")
    assert read(f"--config {file}")[0].policy.json_layout == "natural"


def test_a_config_file_serves_both_sides_and_the_command_line_outranks_it(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "model: M\napi_key: 12345\nport: 9\ntensor-parallel-size: 4\nenable-prefix-caching: false\n"
        "disable-log-stats: false\nrevision: r\nspeculative-config: {method: mtp}\nmax-queue: 3\n"
    )
    line = f"-tp 2 --config {file}"
    assert sent_to_vllm(line) == (
        """M --revision r --no-enable-prefix-caching --speculative-config '{"method": "mtp"}' """
        "--tensor-parallel-size 2"
    )
    chosen, app, listen = read(f"N --engine vllm {line}")
    assert (chosen.source.model, chosen.limits.max_queue, app.api_key, listen.port) == ("N", 3, ("12345",), 9)


@pytest.mark.parametrize(
    "line",
    [
        "api-key:",
        "api_key: ~",
        "api-key: ''",
        "api-key: []",
        "api-key: [a, null]",
        "api-key:\n- ",
        "ssl-certfile:",
        'ssl-certfile: ""',
    ],
)
def test_a_guard_left_blank_in_a_config_file_stops_the_start(tmp_path, monkeypatch, line):
    monkeypatch.setenv("VLLM_API_KEY", "another")
    (file := tmp_path / "serve.yaml").write_text(f"model: M\n{line}\n")
    with pytest.raises(SetupError, match=r"api-key|ssl-certfile"):
        read(f"--config {file}")


@pytest.mark.parametrize(
    "typed", ["012345", "3.10", "1_000", "0x1F", "1e3", "12:30", "2024-01-01", "no", "On"]
)
def test_values_in_a_config_file_stay_as_typed(tmp_path, typed):
    (file := tmp_path / "serve.yaml").write_text(
        f"model: M\napi-key: {typed}\nserved-model-name: [{typed}]\nrevision: {typed}\nenforce-eager: yes\n"
        "speculative-config: {num_speculative_tokens: 3}\nseed: 010\nmax-queue: 1_000\n"
    )
    chosen, app, _ = read(f"--engine vllm --config {file}")
    assert (app.api_key, chosen.names, chosen.source.revision) == ((typed,), (typed,), typed)
    assert chosen.limits.max_queue == 1000 and shlex.join(chosen.engine.arguments).endswith(
        """--enforce-eager --speculative-config '{"num_speculative_tokens": 3}' --seed 010"""
    )


def test_off_dates_and_leading_zeros_mean_what_was_typed_wherever_they_stand(tmp_path):
    (file := tmp_path / "serve.yaml").write_text(
        "model: M\nstore: off\n"
        "default-chat-template-kwargs: {day: 2024-01-01, code: 012, at: 1:30, count: 10}\n"
    )
    options = from_command_line(["--config", str(file)])
    assert take_http_options(options, take_app_flags(options)).store.store == "off"
    assert options["default-chat-template-kwargs"] == {
        "day": "2024-01-01",
        "code": "012",
        "at": "1:30",
        "count": 10,
    }


def test_the_stall_limit_is_longer_than_the_engine_allows_a_step(monkeypatch):
    assert read("M --upstream unix:s")[0].limits.stall_timeout_s > 300
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "900")
    assert read("M --upstream unix:s")[0].limits.stall_timeout_s > 900
    assert read("M --engine local")[0].limits.stall_timeout_s == 120
    assert read("M --stall-timeout-s 5")[0].limits.stall_timeout_s == 5


@pytest.mark.parametrize("model", ["m.gguf", "owner/repo-GGUF", "owner/repo:Q8_0", "owner/repo/m.gguf"])
def test_a_gguf_model_runs_on_llama_server_or_the_message_says_how_to_get_it(tmp_path, monkeypatch, model):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"brew install llama\.cpp"):
        read(model)
    (tmp_path / "llama-server").touch(0o700)
    launch = read(f"{model} --max-model-len 2K --max-num-seqs 2 -ngl 99 --keep 1 --api-key k")[0].engine
    assert shlex.join(launch.arguments) == "--ctx-size 2049 --parallel 2 --kv-unified -ngl 99 --keep 1"


def test_keywords_are_flags_but_cannot_smuggle_one():
    engine = read_settings(
        from_keywords({"model": "M", "engine": "vllm", "dtype": "--api-key", "seed": None})
    ).engine
    assert engine.arguments == ("M", "--dtype=--api-key")
    with pytest.raises(SetupError, match="cannot start with a dash"):
        build_service("M", engine="vllm", lora_modules=["a=b", "--api-key", "k"])
    with pytest.raises(SetupError, match="--port is a setting of `wholeturn serve`"):
        build_service("M", port=1)


def test_help_lists_the_flags(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    assert {"--upstream", "--api-key", "--max-queue", "--dtype"} <= set(capsys.readouterr().out.split())


def test_faults_in_listening_show_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            serve(tmp_path, port=port) as busy,
            serve(tmp_path, "--ssl-keyfile", "key.pem") as half_tls,
            serve(tmp_path, "--ssl-certfile", "missing.pem") as no_file,
        ):
            assert [server.process.wait(60) for server in (busy, half_tls, no_file)] == [2, 2, 2]
            assert f"cannot listen on 127.0.0.1:{port}" in busy.log
            assert "needs --ssl-certfile" in half_tls.log and "--ssl flags" in no_file.log


def test_it_answers_503_while_it_loads_and_a_signal_stops_it_then(tmp_path):
    path = tmp_path / "public"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        upstream = f"127.0.0.1:{silent.getsockname()[1]}"
        with (
            serve(SMOLLM2, "--uds", path, "--upstream", upstream) as server,
            httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as client,
        ):
            silent.settimeout(120)
            with silent.accept()[0]:
                response = client.post("http://localhost/v1/completions", json={})
                assert response.status_code == 503 and "loading" in response.json()["error"]["message"]
                assert server.family() and client.get("http://localhost/live").status_code == 200
                server.process.send_signal(signal.SIGTERM)
                assert server.process.wait(30) == 0 and not path.exists()
                wait_for(lambda: not server.family(), 10)


def test_it_serves_https_with_a_key_and_no_client_can_hold_it_past_the_drain_time(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = ssl.create_default_context(cafile=certificate)
    flags = "--api-key k --served-model-name small --max-model-len 4K --drain-timeout-s 1 --engine local"
    flags += " --unready-s 3 --log-format json"
    with serve(SMOLLM2, *flags.split(), "--ssl-keyfile", key, "--ssl-certfile", certificate) as server:
        url = httpx.URL(server.url)
        assert status_of(f"{url}/v1/models", verify=tls) == 401
        body = {"model": "small", "prompt": "Go", "stream": True, "max_tokens": 4000, "min_tokens": 4000}
        with (
            tls.wrap_socket(
                socket.create_connection((url.host, url.port)), server_hostname=url.host
            ) as hanging,
            httpx.Client(verify=tls, headers={"authorization": "Bearer k"}, timeout=60) as client,
            client.stream("POST", f"{url}/v1/completions", json=body) as stream,
        ):
            hanging.sendall(
                b"POST /tokenize HTTP/1.1\r\nhost: x\r\nx-api-key: k\r\ncontent-length: 9\r\n\r\n{"
            )
            lines = filter(None, stream.iter_lines())
            next(lines), next(lines)
            assert len(server.family()) >= 3
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: client.get(f"{url}/health").status_code == 503)
            wait_for(
                lambda: client.get(f"{url}/live").raise_for_status().headers.get("connection") == "close"
            )
            late = client.post(f"{url}/v1/completions", json={"prompt": "A secret", "max_tokens": 1})
            assert late.status_code == 200
            *_, error, done = lines
            assert (json.loads(error[6:])["error"]["code"], done) == ("engine_unavailable", "data: [DONE]")
            assert server.process.wait(25) == 0  # left alone, either client would hold it for a minute
        logged = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
        (ended,) = (
            line for line in logged if line["request_id"] == late.headers["x-request-id"] and "ending" in line
        )
        assert (ended["ending"], ended["completion_tokens"]) == ("length", 1) and "secret" not in server.log
        wait_for(lambda: not server.family(), 10)
