"""The two `serve` commands, as far as they need no SGLang."""

import http.server
import json
import threading

import pytest

from accel.utils.loopback import free_port
from bench.serving.client import Reply
from bench.serving.load import _decode_speeds


def test_accel_serve_hands_its_options_to_sglangs_launcher(run, monkeypatch):
    launched = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    monkeypatch.setattr("os.execv", lambda program, arguments: launched.append(arguments))
    run("accel", "serve", "a/model", "--kv", "int4", "--sinks", 0, "--", "--tp-size", 2)
    run("accel", "serve", "a/model")
    given, plain = (line[line.index("sglang.launch_server") + 1 :] for line in launched)
    model = ["--tool-call-parser=auto", "--model-path=a/model"]
    address = ["--host=127.0.0.1", "--port=30000"]
    assert given == [*model, "--accel-kv=int4", "--accel-sinks=0", *address, "--tp-size", "2"]
    assert plain == [*model, "--accel-kv=exact", *address]
    run("accel", "serve", "a/model", "--tool-call-parser", "qwen")
    assert "--tool-call-parser=auto" not in launched[-1]


@pytest.mark.parametrize(
    "line",
    [
        "--tp 2 --kv int4 --chunked-prefill-size -1 --enable-metrics --port 9",
        "--kv=int4 --port 9 --tp 2 -- --chunked-prefill-size -1 --enable-metrics",
    ],
)
def test_sglangs_flags_need_no_separator(run, monkeypatch, line):
    launched = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    monkeypatch.setattr("os.execv", lambda program, arguments: launched.extend(arguments))
    run("accel", "serve", "a/model", *line.split())
    ours = "--model-path=a/model --accel-kv=int4 --host=127.0.0.1 --port=9"
    assert " ".join(launched).endswith(f"{ours} --tp 2 --chunked-prefill-size -1 --enable-metrics")
    run("accel", "serve", "--tp", 2, "a/model").assert_one_line("give the model before")


def test_accel_serve_names_what_is_wrong(run, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    run("accel", "serve", "a/model").assert_one_line("SGLang is not installed")
    run("accel", "serve", "a/model", "--kv", "int5").assert_one_line("unknown kv format")
    run("accel", "serve", "a/model", "--pool-gb", 0).assert_one_line("above 0")


@pytest.fixture
def answering():
    """Gives the URL of a server that answers every request alike."""
    answer = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(answer[1].encode())

        do_GET = do_POST

        def log_message(self, *unused):
            pass

    def serve(status, body):
        answer[:] = status, body
        return f"http://127.0.0.1:{server.server_port}"

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield serve
        server.shutdown()


def events(*items):
    return "".join(f"data: {json.dumps(item)}\n\n" for item in items) + "data: [DONE]\n\n"


def test_a_server_that_counts_tokens_only_at_the_end_is_measured(run, answering):
    usage = {"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 6}}
    url = answering(200, events(*[{"choices": [{"text": "ab"}]}] * 3, usage))
    result = run("accel-bench", "serve", url, "--model=m", "--concurrency=1", "--json")
    (row,) = json.loads(result.out)["results"]["serving"]
    assert row["prompt_tokens"] == 50
    assert row["inter_token_ms_p99"] is not None


def test_the_python_api_takes_turns_with_a_server(run, answering, llama):
    usage = {"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 6}}
    url = answering(200, events(*[{"choices": [{"text": "ab"}]}] * 3, usage))
    line = ("accel-bench", "serve", url, "--model=m", "--context=32", "--new-tokens=6", "--kv=int4")
    rows = json.loads(run(*line, "--python-api", llama, "--json").out)["results"]["serving"]
    assert [row["server"] for row in rows] == ["Python API", url.removeprefix("http://")]
    assert rows[0]["decode_speed_up"]["median"] == 1 and rows[1]["decode_speed_up"]["low"] > 0
    run(*line).assert_one_line("are for --python-api")
    run(*line, "--python-api", llama, "--concurrency=2").assert_one_line("one request at a time")


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (400, '{"error": "too long"}', "answered 400"),
        (200, "<html>", "ended a stream without text"),
        (200, "data: <html>", "does not stream in OpenAI's format"),
        (200, events([1]), "does not stream in OpenAI's format"),
        (200, events({"choices": [{"text": "a"}]}), "without its usage"),
        (200, events({"error": "out of memory"}), "failed a request: out of memory"),
    ],
)
def test_a_failed_request_ends_the_benchmark(run, answering, status, body, message):
    run("accel-bench", "serve", answering(status, body), "--model=m").assert_one_line(message)


def test_a_wrong_url_is_named(run, answering):
    run("accel-bench", "serve", "127.0.0.1:1").assert_one_line("is not a URL")
    run("accel-bench", "serve", f"http://127.0.0.1:{free_port()}").assert_one_line("no answer")
    run("accel-bench", "serve", answering(200, "{}")).assert_one_line("lists no model")


def test_decoding_is_timed_while_all_requests_decode():
    early = Reply(0, 10, [(1, 1), (5, 2), (6, 5), (7, 6)])
    late = Reply(0, 10, [(5, 1), (6, 2), (7, 3), (9, 6)])
    assert early.gaps() == [4, 1 / 3, 1 / 3, 1 / 3, 1]
    assert _decode_speeds([[early, late]]) == [3]
    assert _decode_speeds([[early, Reply(0, 10, [(8, 1), (9, 2)])]]) is None
