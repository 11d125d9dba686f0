import json

import pytest

import accel
from accel.data import records
from accel.data.encoding import decode_text
from accel.data.samples import Sample, read_samples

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
    "late.json": ("\n" + as_json({"data": [FIRST, SECOND]}), TEXTS),
    "roles.json": (as_json([{"role": "poet", "text": FIRST}]), TEXTS[:1]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_are_read_as_people_save_them(tmp_path, name, encoding):
    content, expected = FILES[name]
    for line_end in ("\n", "\r\n", "\r"):
        (tmp_path / name).write_bytes(content.replace("\n", line_end).encode(encoding))
        assert read_samples(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", FIRST),
        ("cp1252", "café"),
        ("cp1252", "São Paulo, ação"),
        ("gbk", "你好，世界\n请用简单的话解释。"),
        ("cp1252", "Não há informações sobre a situação. Você está aí?"),
        ("cp1252", "Perché il cielo è blu? Più o meno così."),
        ("cp1251", "Почему небо голубое? Объясните это ребёнку."),
        ("gbk", "天空为什么是蓝色的？请用简单的话向一个十岁的孩子解释。"),
        ("big5", "天空為什麼是藍色的？請用簡單的話向一個十歲的孩子解釋。"),
        ("cp932", "空はなぜ青いのですか？十歳の子供に説明してください。"),
        ("cp949", "하늘은 왜 파란가요? 열 살 아이에게 설명해 주세요."),
    ],
)
def test_a_windows_code_page_is_read_and_named(tmp_path, encoding, text):
    quoted = text.replace('"', '""')
    for name, content in {"old.txt": text, "old.csv": f'id,text\n1,"{quoted}"\n'}.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
        with pytest.warns(accel.AccelWarning, match=f"read as {encoding.replace('gbk', 'gb')}"):
            assert read_samples(tmp_path / name) == [Sample(text)]


@pytest.mark.parametrize(
    "text",
    ['<meta charset="latin-1"> café', "A log: \x1b]0;title\x07 \x1b[31mred", "😀😀", "", "2"],
)
def test_utf8_stays_as_it_is(text):
    assert decode_text(text.encode(), "standard input") == text


def test_a_few_accents_among_ascii_are_not_taken_for_chinese():
    content = "id,prompt\n1,What does this mean: São Paulo ação\n2,Why is the sky blue?\n"
    with pytest.warns(accel.AccelWarning, match="read as cp1252"):
        assert decode_text(content.encode("cp1252"), "a.csv") == content


ROWS = "1,Why is the sky blue?,Light\n2,question,4\n"


@pytest.mark.parametrize(
    "content",
    [
        f"id,prompt,answer\n{ROWS}",
        f"Prompt,,\nid,prompt,answer\n{ROWS}",
        f"Prompt,Sheet1,v2\nid,prompt,answer\n{ROWS}",
        f"Prompt\n\nid,prompt,answer\n{ROWS}",
        f",Text,\nQuestion,v2,\n,,\nid,prompt,answer\n{ROWS}",
        f'"Our\nprompt\nlist",,\nid,prompt,answer\n{ROWS}',
        f"Exported:,2024-01-31,12:00\nid,prompt,answer\n{ROWS}",
        f"# columns: id, prompt, answer\nid,prompt,answer\n{ROWS}",
        f",prompt,answer\n{ROWS}",
        f"Prompt,,\nid,prompt,answer\n{ROWS}id,prompt,answer,\n",
        "sep=;\nPrompt;;\nid;prompt;cost\n" + ROWS.replace(",", ";"),
        "Text\n\nprompt\nWhy is the sky blue?\nquestion\n",
        "prompt,,\nWhy is the sky blue?,,\nquestion,,\n",
        "prompt,type\nWhy is the sky blue?,question\nquestion,text\n",
    ],
)
def test_the_header_is_told_from_titles_and_values(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    asked = [sample.messages[0]["content"] for sample in read_samples(tmp_path / "a.csv")]
    assert asked == ["Why is the sky blue?", "question"]


@pytest.mark.parametrize("head", ["Exported by,Jane,today\n\nid,prompt,answer", "id,prompt,2024"])
def test_a_doubtful_header_is_refused_only_if_its_name_comes_again_as_a_value(tmp_path, head):
    (tmp_path / "a.csv").write_text(f"{head}\n{ROWS.replace('question', 'Who?')}")
    assert [sample.messages[0]["content"] for sample in read_samples(tmp_path / "a.csv")] == [
        "Why is the sky blue?",
        "Who?",
    ]
    (tmp_path / "a.csv").write_text(f"{head}\n{ROWS}")
    with pytest.raises(accel.AccelError, match="line 1: no column is named"):
        read_samples(tmp_path / "a.csv")


def test_a_header_under_a_title_may_have_a_question_as_a_heading(tmp_path):
    (tmp_path / "a.csv").write_text("Prompt\nid,prompt,Is it right?\n1,Why is it?,yes\n")
    assert [own.messages[0]["content"] for own in read_samples(tmp_path / "a.csv")] == [
        "Why is it?"
    ]


def test_a_single_column_keeps_its_commas_and_quotes(tmp_path):
    lines = ["Images, text, sound", 'She said, "no" twice', "Dear Ann,", "Bye"]
    (tmp_path / "a.csv").write_text("\n".join(["text", *lines]))
    assert read_samples(tmp_path / "a.csv") == list(map(Sample, lines))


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
        (
            "a.csv",
            b"id,type,content\n1,question,Why is the sky blue?\n2,question,What is 2+2?\n"
            b"3,text,A story.\n",
            r"line 1: no column is named .*\(it has id, type, content\)",
        ),
        ("a.csv", b"type,content\nquestion,Why\n", "line 1: .*it has type, content"),
        ("a.csv", b"type,content\n\nquestion,Why\n\ntext,So\n", "line 1: .*it has type, content"),
        ("a.csv", b",type\n0,question\n1,text\n", "line 1: .*it has type"),
        ("a.csv", b"id;body\n1;images, text, sound\n2;a, b, c", "line 1: .*it has id, body"),
        ("a.csv", b'id,body\n1,"a\n\ntext\nb"\n', "line 1: .*it has id, body"),
        ("a.csv", b"1,question,Why\n2,answer,So\n", "line 1: .*this is no header"),
        ("a.csv", b"question,Why is it?\ntext,A story.\n", "line 1: .*this is no header"),
        ("a.csv", b"question,Why is it?\nanswer,Light.\n", "line 1: .*this is no header"),
        ("a.csv", b"Prompt,,\nid,body,answer\n1,a,b\n", "line 1: this may be a title"),
        ("a.csv", b"prompt,Prompt\na,b\n", "line 1: two columns are named prompt"),
        ("a.csv", b"id,text\n1,a\n2,b,c", "line 3: 3 cells under 2 headings"),
        ("a.csv", b'id,text\n1,"never closed\n2,b', "line 2: "),
        ("a.txt", "é\né".encode() + b"\xff", "line 2: not valid UTF-8"),
        ("a.txt", ("plain text " * 900 + "déjà vu é").encode()[:-1], "line 1: not valid UTF-8"),
        ("a.txt", b" \n", "holds no text"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(accel.AccelError, match=f"{name}.*{message}"):
        read_samples(tmp_path / name)


def test_too_much_data_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(records.max_bytes() + 1)
    with pytest.raises(accel.AccelError, match=r"huge\.txt has more than .* quarter of the memory"):
        read_samples(tmp_path)


def test_a_folders_texts_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "max_bytes", lambda: 10)
    for name in "ab":
        (tmp_path / name).write_text("sixsix")
    with pytest.raises(accel.AccelError, match=f"{tmp_path.name} has more than 10 bytes"):
        read_samples(tmp_path)
