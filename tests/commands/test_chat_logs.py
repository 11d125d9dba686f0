"""Logged chats reach the chat template whole, wherever they are used."""

import csv
import json

import httpx
import pytest

import accel
from accel.data import corpus
from accel.data.chat_logs import read_messages
from accel.data.samples import Sample, read_samples
from accel.train.offline import questions
from bench.core import passages, tasks
from bench.serving.client import Client
from tests import tiny

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = {"name": "weather", "arguments": {"city": "Oslo"}}
SPELLED = CALLED | {"arguments": '{"city": "Oslo"}'}
SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Cold?"}
ANSWER = {"role": "assistant", "content": "Yes."}
TEMPLATE = (
    "{% for tool in tools or () %}tool {{ tool.function | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}{% endif %}|{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
HISTORY = (
    f"tool {json.dumps(FUNCTION)}\nsystem: Be brief.|user: Cold?|"
    'assistant: weather{"city": "Oslo"}|tool: {"degrees": 0}|'
)


def log(call, result, **more):
    messages = [SYSTEM, ASKED, {"role": "assistant"} | call, result, ANSWER]
    return {"messages": messages} | (more or {"tools": TOOLS})


RESULT = {"role": "tool", "tool_call_id": "c1", "content": '{"degrees": 0}'}
OPENAI = log(
    {"content": None, "tool_calls": [{"id": "c1", "type": "function", "function": SPELLED}]}, RESULT
)
ANTHROPIC = log(
    {"content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}]},
    {"role": "user", "content": [RESULT | {"type": "tool_result", "tool_use_id": "c1"}]},
    tools=[{"name": "weather", "input_schema": {"type": "object"}}],
    system="Be brief.",
)
LOGS = {
    "openai": OPENAI,
    "functions": log(
        {"function_call": SPELLED}, RESULT | {"role": "function"}, functions=[FUNCTION]
    ),
    "transformers": log(
        {"tool_calls": [{"function": CALLED}]}, RESULT | {"content": {"degrees": 0}}
    ),
    "strings": log({"tool_calls": json.dumps([CALLED])}, RESULT, tools=json.dumps(TOOLS)),
    "nulls": OPENAI | {"messages": [{"tool_calls": None} | own for own in OPENAI["messages"]]},
    "anthropic": ANTHROPIC | {"messages": ANTHROPIC["messages"][1:]},
}


@pytest.fixture(scope="module")
def tokenizer():
    made = tiny.tokenizer()
    made.chat_template = TEMPLATE
    return made


@pytest.fixture
def save(tmp_path):
    def write(record):
        (tmp_path / "log.jsonl").write_text(json.dumps(record))
        return str(tmp_path / "log.jsonl")

    return write


@pytest.mark.parametrize("name", LOGS)
def test_tools_and_calls_reach_the_template(save, tokenizer, name):
    samples = read_samples(path := save(LOGS[name]))
    (calibrated,), _ = corpus.choose(tokenizer, samples, 1024, 8)
    assert tokenizer.decode(calibrated) == f"{HISTORY}assistant: Yes.|"
    (trained,) = questions._encode(tokenizer, samples[0])
    (timed,) = tasks.tasks(tokenizer, [path], ())["log"]
    assert tokenizer.decode(trained) == tokenizer.decode(timed) == f"{HISTORY}assistant:"


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_table_holds_the_same_chats(save, tmp_path, spell):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([OPENAI, map(spell, OPENAI.values())])
    assert read_samples(tmp_path / "a.csv") == read_samples(save(OPENAI))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [(spell([ASKED]), "", ""), ("", spell(["Cold?", "Why?"]), ""), ("Cold?", "", "none")]
        csv.writer(file).writerows([("prompt", "turns", "tools"), *rows])
    assert read_samples(tmp_path / "a.csv") == [Sample(messages=(ASKED,))] * 3


def test_tools_choose_the_template_for_them(save):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": "plain", "tool_use": TEMPLATE}
    for record, expected in ((OPENAI, f"{HISTORY}assistant:"), ({"prompt": "Hi"}, "plain")):
        (sample,) = read_samples(save(record))
        assert tokenizer.decode(tasks.prompt_of(tokenizer, sample)) == expected


def test_without_a_template_tools_and_calls_are_text(save):
    parts = [json.dumps(*TOOLS), "Be brief.", "Cold?", json.dumps(CALLED), '{"degrees": 0}', "Yes."]
    assert passages.texts([save(OPENAI)]) == {"log.jsonl": "\n\n".join(parts)}


def test_a_server_gets_the_chat_as_it_was_logged(save):
    def answer(request):
        sent.append(json.loads(request.content))
        return httpx.Response(200, json={"choices": [{"message": OPENAI["messages"][2]}]})

    sent, client = [], Client("http://127.0.0.1", "model", None, 1)
    client._http = httpx.Client(base_url=client.url, transport=httpx.MockTransport(answer))
    assert "Oslo" in client.chat(*tasks.streams([save(OPENAI)])["log"], 8)
    assert sent[0]["tools"] == TOOLS
    assert sent[0]["messages"] == [SYSTEM, ASKED, OPENAI["messages"][2] | {"content": ""}, RESULT]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": ["Cold?"]},
        {"role": "user", "content": ["Co", {"type": "input_text", "text": "ld?"}]},
        {"role": "user", "content": {"type": "text", "text": "Cold?"}},
        {"Role": "Human", "Content": "Cold?"},
    ],
)
def test_content_in_parts_is_read(save, message):
    assert read_samples(save([message])) == [Sample(messages=(ASKED,))]


@pytest.mark.parametrize("result", [["a.py", "b.py"], [{"type": "file", "name": "a.py"}]])
def test_a_list_that_a_tool_returns_stays_json(result):
    (message,) = read_messages([{"role": "tool", "content": result}], "a log")
    assert json.loads(message["content"]) == result


def test_images_are_left_out_aloud(save):
    content = [{"type": "image_url", "image_url": {"url": "a.png"}}, "Cold?"]
    with pytest.warns(accel.AccelWarning, match="without their images"):
        assert read_samples(save([ASKED | {"content": content}])) == [Sample(messages=(ASKED,))]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([ASKED | {"content": [{"value": "Hi"}]}], r"has no text \(it has value\)"),
        ([ASKED | {"content": 0}], "content must be a string"),
        ([ANSWER | {"tool_calls": [{"id": "c1"}]}], "a tool call has no name"),
        ({"messages": [ASKED], "tools": "weather"}, "tools must be a list of JSON objects"),
    ],
)
def test_what_would_be_lost_is_refused(save, record, message):
    with pytest.raises(accel.AccelError, match=f"log.jsonl, line 1: .*{message}"):
        read_samples(save(record))
