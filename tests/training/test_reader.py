"""Users' files into rows."""

import csv
import gzip
import io
import json
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafthead import DraftheadError
from drafthead.training.data.options import Source
from drafthead.training.data.readers import json as json_rows
from drafthead.training.data.readers.files import Reader, read_rows
from drafthead.training.data.readers.records import MAX_CHARACTERS, BrokenRow
from drafthead.training.data.readers.rows import normalise
from drafthead.training.data.row_index import RowIndex

ASKED, ANSWERED = 'Où est "ça", alors?', "Ici."
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]
LINE = json.dumps({"messages": MESSAGES}, ensure_ascii=False)
QUOTED = '"Où est ""ça"", alors?"'


def dumped(value, **options):
    return json.dumps(value, **options).encode()


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


SAME = {
    "wrapped.json": dumped(
        {"version": [1], "Data": [{"messages": MESSAGES}], "next": None}, indent=1
    ),
    "columns.json": dumped({"prompt": [ASKED, None], "response": [ANSWERED, None]}),
    "conversations.json": dumped({"messages": [MESSAGES]}),
    "frame.json": dumped({"prompt": {"0": ASKED}, "response": {"0": ANSWERED}}),
    "cells.csv": table(
        ["prompt", "completion"], [json.dumps(MESSAGES[:1]), json.dumps(MESSAGES[1:])]
    ),
    "python.csv": table(["", "messages"], [0, [message | {"name": None} for message in MESSAGES]]),
    "numpy.csv": table(["messages"], [f"[{MESSAGES[0]}\n {MESSAGES[1]}]"]),
    "messages.jsonl": LINE.encode(),
    "lines.json": f"\ufeff\r\n{LINE}\r\n\r\n{{}}".encode(),
    "packed.jsonl.gz": gzip.compress(LINE.encode()),
    "no-mark.JSONL": LINE.encode("utf-16-le"),
    "bare.jsonl": dumped(MESSAGES),
    "sharegpt.json": dumped(
        [{"conversations": [{"from": "Human", "value": ASKED}, {"from": "gpt", "value": ANSWERED}]}]
    ),
    "parts.jsonl": dumped(
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ASKED}]}, MESSAGES[1]]}
    ),
    "alpaca.json": dumped(
        [{"instruction": ASKED, "input": None, "output": ANSWERED, "history": []}], indent=1
    ),
    "pandas.jsonl": dumped({"Question": ASKED, "system": float("nan"), "Answer": ANSWERED}),
    "completion.jsonl": dumped({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}),
    "sheet.csv": f"My prompts\r\nPrompt;Response\r\n{QUOTED};Ici.\r\n;\r\n".encode("utf-16"),
    "mac.tsv.gz": gzip.compress(f"id\tINPUT\tOUTPUT\r7\t{ASKED}\tIci.\r".encode()),
    "nested.csv": ('messages\n"' + json.dumps(MESSAGES).replace('"', '""') + '"').encode(),
}


@pytest.mark.parametrize("name", SAME)
def test_one_conversation_prints_the_same_from_every_format(name, tmp_path, cli):
    (tmp_path / name).write_bytes(SAME[name])
    assert cli("data", tmp_path / name, "--json")[:2] == (0, LINE + "\n")


WEATHER = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
WITH_TOOLS = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": CALL}],
        },
        {"role": "tool", "content": "dry"},
        {"role": "assistant", "content": "No.", "reasoning_content": "It is dry."},
    ],
    "tools": [{"type": "function", "function": WEATHER}],
}


def test_tools_and_reasoning_in_every_spelling():
    def parts(role, *pairs):
        return {"role": role, "content": [{"type": kind, "value": value} for kind, value in pairs]}

    system, user, _, tool, _ = WITH_TOOLS["messages"]
    call = {"function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    openai = [{"role": "assistant", "content": None, "tool_calls": [call]}, tool]
    openai += [{"role": "assistant", "content": "No.", "reasoning": "It is dry."}]
    said = {"human": "Rain?", "function_call": json.dumps(CALL), "observation": "dry"}
    sharegpt = [
        {"from": k, "value": v}
        for k, v in (said | {"gpt": "<think>\nIt is dry.\n</think>\n\nNo."}).items()
    ]
    in_parts = [parts("assistant", ("tool_call", json.dumps(CALL))), parts("tool", ("text", "dry"))]
    in_parts += [parts("assistant", ("reasoning", "It is dry."), ("text", "No."))]
    for record in (
        WITH_TOOLS,
        {"messages": [system, user, *openai], "functions": [WEATHER]},
        {"conversations": sharegpt, "system": "Be brief.", "tools": json.dumps([WEATHER])},
        {"messages": [system, user, *in_parts], "tools": json.dumps(WITH_TOOLS["tools"])},
    ):
        assert normalise(record, "").content() == WITH_TOOLS


@pytest.mark.parametrize("spell", [json.dumps, lambda value: value], ids=["as text", "nested"])
def test_a_null_in_a_tools_json_is_a_value(spell):
    tool = {"name": "agenda", "parameters": {"properties": {"until": {"default": None}}}}
    call = {"id": None, "function": {"name": "agenda", "arguments": spell({"until": None})}}
    messages = [
        MESSAGES[0],
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": {"next": None}},
    ]
    row = normalise({"messages": messages, "tools": spell([tool | {"description": None}])}, "")
    assert row.tools == [{"type": "function", "function": tool}]
    expected = {"type": "function", "function": {"name": "agenda", "arguments": {"until": None}}}
    assert (row.messages[1]["tool_calls"], row.messages[2]["content"]) == (
        [expected],
        '{"next": null}',
    )


def test_parquet_saved_and_streamed_sets_through_datasets(tmp_path):
    import datasets

    # Arrow fills each row with the other's fields, as nulls.
    rows = [WITH_TOOLS, {"messages": MESSAGES}]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "card/b[1].parquet")
    table.to_parquet(tmp_path / "card/chat.parquet")
    datasets.DatasetDict(spare=table).save_to_disk(tmp_path / "saved")
    files = "  data_files:\n  - split: sft\n    path: chat.parquet"
    (tmp_path / "card/README.md").write_text(f"---\nconfigs:\n- config_name: chat\n{files}\n---\n")
    for source in (
        Source(str(tmp_path / "card/b[1].parquet")),
        Source(str(tmp_path / "saved"), split="spare"),
        Source(str(tmp_path / "card"), split="sft"),
    ):
        assert [row.content() for row in read_rows(source)] == rows
    (tmp_path / "two").mkdir()
    table.to_parquet(tmp_path / "two/chat.parquet")
    (tmp_path / "two/README.md").write_text(
        f"---\nconfigs:\n- config_name: a\n{files}\n- config_name: b\n{files}\n---\n"
    )
    for source, message in [
        (Source(str(tmp_path / "card")), r"sft.* Set data.split"),
        (Source(str(tmp_path / "card"), split="sft[:1]"), "data.max_rows"),
        (Source(str(tmp_path / "saved")), "data.split cannot be train. Choose from: spare"),
        (Source(str(tmp_path / "two")), r"Set data.subset to one of \['a', 'b'\]"),
    ]:
        with pytest.raises(DraftheadError, match=message):
            read_rows(source)


def test_media_columns_are_not_decoded_and_json_columns_keep_their_nulls(tmp_path):
    import datasets

    call = {"type": "function", "function": {"name": "agenda", "arguments": {"until": None}}}
    messages = [MESSAGES[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
    table = datasets.Dataset.from_dict(
        {"messages": [messages]}, datasets.Features(messages=datasets.List(datasets.Json()))
    )
    table = table.add_column("photo", [{"bytes": b"no image", "path": None}]).cast_column(
        "photo", datasets.Image()
    )
    table.to_parquet(tmp_path / "set.parquet")
    table.save_to_disk(tmp_path / "saved")
    for name in "set.parquet", "saved":
        source = Source(str(tmp_path / name))
        assert [row.messages for row in Reader(drop_media=True).rows(source)] == [messages]
        with pytest.raises(DraftheadError, match="row 1: image 1 is in none of the formats"):
            read_rows(source)


def test_a_hub_set_is_read_at_one_commit_and_a_refusal_has_its_remedy(monkeypatch):
    import datasets
    import httpx
    import huggingface_hub

    def load(*names, **options):
        asked.append((*names, options["data_dir"], options["revision"]))
        if names[0] == "owner/gated":
            response = httpx.Response(401, request=httpx.Request("GET", "http://localhost"))
            raise FileNotFoundError("gated") from huggingface_hub.errors.GatedRepoError(
                "401", response=response
            )
        return datasets.Dataset.from_list([{"text": "again"}]).to_iterable_dataset().repeat(None)

    asked = []
    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(
        huggingface_hub,
        "resolve_revision",
        lambda *_, **k: SimpleNamespace(resolved=f"{k['revision']} now"),
    )
    source = Source("owner/set/en/chat@v1", subset="small", max_rows=5)
    reader = Reader()
    assert len(list(reader.rows(source))) == 5
    assert reader.revisions == {source.path: "v1 now"}
    list(Reader(revisions={source.path: "v1 then"}).rows(source))
    assert asked == [
        ("owner/set", "small", "en/chat", "v1 now"),
        ("owner/set", "small", "en/chat", "v1 then"),
    ]
    with pytest.raises(DraftheadError, match="hf auth login"):
        read_rows("owner/gated")
    for mistyped in "logs/today/chats.jsonl", "chats", "./a/b", "/a/b":
        with pytest.raises(DraftheadError, match="there is no file"):
            read_rows(mistyped)


def test_a_folder_gives_one_split_and_a_pattern_its_files(jsonl, tmp_path):
    for name in "set/a.jsonl", "set/train-1.jsonl", "set/test.jsonl", "set/.hidden.jsonl":
        jsonl([{"text": name}], name)
    (tmp_path / "set/README.txt").write_text("about")

    def texts(path, **keys):
        return [row.text for row in read_rows(Source(str(tmp_path / path), **keys))]

    assert texts("set") == ["set/a.jsonl", "set/train-1.jsonl"]
    assert texts("set", split="test") == ["set/test.jsonl"]
    assert texts("set/t*.jsonl") == ["set/test.jsonl", "set/train-1.jsonl"]


def test_columns_and_encoding_named_by_hand(tmp_path, cli):
    (tmp_path / "a.csv").write_bytes(
        f"Prompt,My Query,reply\nother,{QUOTED},Ici.\n".encode("cp1252")
    )
    words = [
        "data",
        tmp_path / "a.csv",
        "--json",
        "data.encoding=cp1252",
        "data.columns.prompt=my query",
    ]
    assert cli(*words, "data.columns.response=reply")[:2] == (0, LINE + "\n")
    assert "has no column replay" in cli(*words, "data.columns.response=replay")[2]
    assert "Did you mean response?" in cli(*words, "data.columns.respons=reply")[2]


HUGE = "x" * (MAX_CHARACTERS + 200)
LINES = ("x" * 999 + "\n") * 4500
BROKEN = {
    "cut.jsonl": (f"{LINE}\n{LINE[:45]}\n{LINE}", "line 2: not valid JSON", "not valid JSON"),
    "open.jsonl": (f'{LINE}\n{{"prompt": "a",\n{LINE}', "line 2: not valid JSON", "not valid JSON"),
    "columns.jsonl": (f'{LINE}\n\n{{"foo": 1}}\n{LINE}', "line 3: it has only foo", "no prompt"),
    "role.json": (
        f'[{LINE},\n{{"messages": [{{"role": "cat"}}]}},{LINE}]',
        "line 2, item 2: a mes",
        "unknown role",
    ),
    "body.jsonl": (
        f"{LINE}\n{LINE.replace('content', 'said')}\n{LINE}",
        "line 2: a message needs its t",
        "malformed",
    ),
    "latin.csv": ("prompt\na\nO\udcf9\nb", "line 3: not UTF-8", "not UTF-8"),
    "half.jsonl": (f'{LINE}\n"\\ud83d"\n{LINE}', "line 2: .* is half of a character", "not UTF-8"),
    "comma.csv": ('prompt,id\n"a\nb",1\na, b,2\nc,3', "line 4: more fields", "malformed"),
    "quote.csv": ('prompt\na\n"b" c\nd', "line 3: a quote is out of place", "malformed"),
    "cut.csv": (
        'prompt\na\n"[{""role"": ""user"", ""cont"\nb',
        "line 3: a list of messages",
        "malformed",
    ),
    "digits.jsonl": (
        f'{LINE}\n{{"prompt": "a", "tools": "[{"1" * 5000}]"}}\n{LINE}',
        "line 2: .* digits",
        "malformed",
    ),
    "lists.jsonl": (
        f'{LINE}\n{{"prompt": ["a", "b"], "output": ["c", "d"]}}\n{LINE}',
        "line 2: .* lists",
        "malformed",
    ),
    "texts.jsonl": (
        f'{LINE}\n{{"text": ["a", "b"]}}\n{LINE}',
        "line 2: text is a list",
        "malformed",
    ),
    "lines.csv": (f'text\na\n"{LINES}"\nb', "line 3: .* 4,000,000 characters", "too large"),
    "wide.csv": (
        f"id,text\n1,a\n{HUGE[:-1000]},{'y' * 2000}\n2,b",
        "line 3: .* 4,000,000 characters",
        "too large",
    ),
    "log.jsonl": (
        f"{LINE}\n{json.dumps([{'role': 'user', 'content': LINES[:9000]}] * 999)}\n{LINE}",
        "line 2: .* 4,000,000",
        "too large",
    ),
    "deep.jsonl": (
        f'{LINE}\n{{"a": {"[" * 10**5}\n{LINE}',
        "line 2: nested too deeply",
        "nested too deeply",
    ),
    "65.jsonl": (
        f'{LINE}\n{{"a": {"[" * 64}{"]" * 64}}}\n{LINE}',
        "line 2: .* 64 levels",
        "nested too deeply",
    ),
    "huge.jsonl": (
        f'{LINE}\n{{"text": "{HUGE * 3}"}}\n{LINE}',
        "line 2: .* 4,000,000 characters",
        "too large",
    ),
    "huge.csv": (f"text\na\n{HUGE}\nb", "line 3: .* 4,000,000 characters", "too large"),
    "huge.txt": (f"a\n{HUGE}\nb", "line 2: .* 4,000,000 characters", "too large"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_row_names_its_place_and_cause_or_is_skipped_and_counted(name, tmp_path):
    content, message, reason = BROKEN[name]
    (tmp_path / name).write_text(content, encoding="utf-8", errors="surrogateescape")
    with pytest.raises(DraftheadError, match=f"{name}, {message}"):
        read_rows(str(tmp_path / name))
    reader = Reader(skip_broken=True)
    assert len(list(reader.rows(Source(str(tmp_path / name))))) == 2
    assert reader.counts == {f"rows dropped: {reason}": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.json", f"[{LINE},\n{LINE}".encode(), "line 2: .* ends inside the array"),
        ("cut.jsonl.gz", gzip.compress(LINE.encode())[:-9], "damaged gzip"),
        ("twice.csv", b"prompt,Prompt\na,b", "two columns are named prompt"),
        ("headless.csv", b"a,b\nc,d", "data.columns.prompt=NAME"),
        ("title.csv", b"Question\n\nid,prompt\n1,a", "lines 1 and 3 could each be the header"),
        ("open.csv", b'prompt\na\n"b\nc\nd', "line 3: a quote is out of place or never closed"),
        ("inner.csv", b'prompt\na\n"b "c"\nd"', "line 3: a quote is out of place"),
        ("endless.csv", b"prompt\na\n" + 3 * HUGE.encode(), "line 3: .* 4,000,000 characters"),
        (
            "ragged.json",
            dumped({"prompt": ["a", "b"], "response": ["c"]}),
            "prompt has 2, and response has 1",
        ),
        (
            "unclear.json",
            dumped({"name": "mine", "prompt": ["a", "b"]}),
            "columns or one conversation",
        ),
        ("empty.txt", b"\n", "no rows"),
        ("sheet.xlsx", b"PK", "unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_file_that_cannot_be_read_says_why(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DraftheadError, match=message):
        list(Reader(skip_broken=True).rows(Source(str(tmp_path / name))))


KEYS = st.sampled_from(
    ["messages", "role", "content", "prompt", "output", "tools", "tool_calls", "type", "history"]
)
WORDS = st.sampled_from(["user", "assistant", "tool_call", "text", "[1]", "", "{"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, JSON, max_size=2), st.dictionaries(KEYS, JSON, max_size=2))
def test_any_record_is_refused_or_has_a_normal_form_that_stays_as_it_is(row, message):
    try:
        found = normalise({"messages": [MESSAGES[0], {"role": "assistant"} | message]} | row, "")
    except BrokenRow:
        return
    assert found is None or normalise(found.content(), "").content() == found.content()


@pytest.mark.parametrize(
    ("separator", "around"), [("\n", "%s"), (",\n", "[%s]"), (",\n", '{"a": 1, "data": [%s]}')]
)
def test_rows_and_lines_are_right_across_the_edges_of_the_buffer(
    separator, around, tmp_path, monkeypatch
):
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 60)
    texts = ["é" * (index % 45 + 1) for index in range(300)]
    body = separator.join(
        json.dumps({"text": text}, ensure_ascii=False) + " " * 7 * len(text) for text in texts
    )
    (tmp_path / "a.json").write_text(around % body, encoding="utf-8")
    found = [(row.place.split(", ")[1], row.text) for row in read_rows(str(tmp_path / "a.json"))]
    assert found == [(f"line {number}", text) for number, text in enumerate(texts, 1)]


def test_an_array_of_messages_is_refused_before_its_end_is_read(monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 1000)
    file = io.StringIO(json.dumps(MESSAGES * 1000))
    _, record = next(json_rows.json_records(file, "log.json", ["messages"]))
    assert (record.reason, file.tell() < 5000) == ("too large", True)


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        (
            "one.csv",
            b'\xef\xbb\xbfprompt\r\nA, b\r\n"C; d, ""e"""\r\nf|g',
            [["A, b"], ['C; d, "e"'], ["f|g"]],
        ),
        (
            "turns.csv",
            table(["turns"], ["['a' \"b's\"]"], ["['c', 'd']"]),
            [["a", "b's"], ["c", "d"]],
        ),
        (
            "words.csv",
            table(["prompt"], ['[{"name": "Ann"}]'], [f"{MESSAGES} is?"]),
            [['[{"name": "Ann"}]'], [f"{MESSAGES} is?"]],
        ),
        ("turns.json", dumped({"turns": ["a", "b"]}), [["a", "b"]]),
        (
            "turns.jsonl",
            b'{"prompt": ["a", "b"]}\n{"prompt": ["c"], "data": [1]}',
            [["a", "b"], ["c"]],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_only_looks_like_structure_stays_text_or_turns(name, content, rows, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert [
        [message["content"] for message in row.messages] for row in read_rows(str(tmp_path / name))
    ] == rows


def test_rows_do_not_stay_in_memory(jsonl, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_CHARACTERS", 20_000)
    peaks = []
    for count in 100, 1000:
        path = jsonl({"prompt": f"{index} " * 1000} for index in range(count))
        tracemalloc.start()
        RowIndex(tmp_path / "rows", [Source(path)], Reader()).split(8, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize(("weights", "share"), [((1, 3), 0.25), ((None, None), 0.8)])
def test_a_mix_keeps_its_proportions_and_loses_no_row(weights, share, jsonl, tmp_path):
    paths = [
        jsonl(({"text": f"{n} {i}"} for i in range(count)), f"{n}.jsonl")
        for n, count in (("a", 160), ("b", 40))
    ]
    row_index = RowIndex(
        tmp_path / "rows", [Source(*pair) for pair in zip(paths, weights, strict=True)], Reader()
    )
    held_out, order = ([row.text for row in row_index.read(part)] for part in row_index.split(8, 0))
    assert not {*held_out} & {*order} and len({*held_out, *order}) == 200
    assert Counter(text[0] for text in order[:40])["a"] == pytest.approx(40 * share, abs=1)
    assert (len(order) > len({*order})) == bool(weights[0])
