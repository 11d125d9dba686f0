import json

import pytest

import accel
from accel import texts
from accel.texts import Sample, read_samples

FIRST, SECOND = 'Café, "au lait"\nin two lines', "日本語"
TEXTS = [Sample(FIRST), Sample(SECOND)]
QUOTED = '"' + FIRST.replace('"', '""') + '"'
CHAT = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"})


def as_json(value, **keywords):
    return json.dumps(value, ensure_ascii=False, **keywords)


FILES = {
    "plain.txt": (f"{FIRST}\n", TEXTS[:1]),
    "lines.JSONL": (f"{as_json({'text': FIRST})}\n\n{as_json({'Text': SECOND, 'id': 2})}\n", TEXTS),
    "list.json": (as_json([{"text": FIRST}, None, {"text": " "}, SECOND], indent=1), TEXTS),
    "wrapped.json": (as_json({"name": "set", "data": [{"TEXT": FIRST}, {"text": SECOND}]}), TEXTS),
    "prompts.jsonl": (as_json({"prompt": "Hi"}), [Sample(messages=CHAT[:1])]),
    "gsm8k.jsonl": (as_json({"question": "Hi", "answer": "1"}), [Sample(messages=CHAT[:1])]),
    "mt-bench.jsonl": (as_json({"turns": ["Hi", "Again"]}), [Sample(messages=CHAT[:1])]),
    "chats.jsonl": (as_json({"messages": CHAT}), [Sample(messages=CHAT)]),
    "table.csv": (f"id,Text\n1,{QUOTED}\n,\n\n2,{SECOND}\n", TEXTS),
    "european.CSV": (f"My export\nid; text \n1;{QUOTED}\n2;{SECOND}", TEXTS),
    "tabs.tsv": (f"text\tid\n{QUOTED}\t1\n{SECOND}\t2\n", TEXTS),
    "column.csv": ("text\nOne, and two\n", [Sample("One, and two")]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_are_read_as_people_save_them(tmp_path, name, encoding):
    content, expected = FILES[name]
    for line_end in ("\n", "\r\n", "\r"):
        (tmp_path / name).write_bytes(content.replace("\n", line_end).encode(encoding))
        assert read_samples(tmp_path / name) == expected


def test_a_windows_code_page_is_read_with_a_warning(tmp_path):
    (tmp_path / "old.txt").write_bytes(FIRST.encode("cp1252"))
    with pytest.warns(accel.AccelWarning, match="Windows-1252"):
        assert read_samples(tmp_path / "old.txt") == TEXTS[:1]


def test_a_folder_is_read_in_order_without_hidden_or_binary_files(tmp_path):
    files = {"a.md": FIRST, "b/c.json": as_json([SECOND]), ".git/HEAD": "x", "d.png": "\0\0\1\0\0"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.warns(accel.AccelWarning, match=r"skipped 1 .*d\.png"):
        assert read_samples(tmp_path) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"\n{"text": "c"}', "line 2: invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', r"line 3: .* no text.*it has body"),
        ("a.jsonl", b'{"text": 5}', "line 1: text must be a string"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: a message has no content"),
        ("a.json", b'[\n "a",\n "b"\n "c"]', "line 4: invalid JSON"),
        ("a.csv", b"id,body\n1,a", "line 1: no column is named"),
        ("a.csv", b"id,text\n1,a\n2,b,c", "line 3: 3 cells under 2 headings"),
        ("a.csv", b'id,text\n1,"never closed\n2,b', "line 2: "),
        ("a.txt", "é\né".encode() + b"\xff", "line 2: not valid UTF-8"),
        ("a.txt", b" \n", "holds no text"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(accel.AccelError, match=f"{name}.*{message}"):
        read_samples(tmp_path / name)


def test_too_much_data_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(texts.most_bytes() + 1)
    with pytest.raises(accel.AccelError, match=r"huge\.txt has more than .* quarter of the memory"):
        read_samples(tmp_path)


def test_a_folders_texts_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "most_bytes", lambda: 10)
    for name in "ab":
        (tmp_path / name).write_text("sixsix")
    with pytest.raises(accel.AccelError, match=f"{tmp_path.name} has more than 10 bytes"):
        read_samples(tmp_path)
