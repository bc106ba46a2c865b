import gzip
import json
import math
import random

import pyarrow
import pyarrow.parquet
import pytest
import torch

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head
from drafthead.targets.loading import load_target
from drafthead.targets.probe import choose_scorer
from drafthead.training.data.files import read_rows
from drafthead.training.data.self_prompts import write_prompts
from drafthead.training.data.sources import UserRows
from drafthead.training.data.store import Shard, write_shard
from drafthead.training.data.writer import Writer

ASKED, ANSWERED = 'Où est "ça", alors?', "Ici."
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}]
LINE = json.dumps({"messages": MESSAGES}, ensure_ascii=False)
SAME = {
    "messages.jsonl": LINE.encode(),
    "lines.json": f"\ufeff\r\n{LINE}\r\n\r\n{{}}".encode(),
    "packed.jsonl.gz": gzip.compress(LINE.encode()),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "Human", "value": ASKED}, {"from": "gpt", "value": ANSWERED}]}]
    ).encode(),
    "parts.jsonl": json.dumps(
        {"messages": [{"role": "user", "content": [{"type": "text", "text": ASKED}]}, MESSAGES[1]]}
    ).encode(),
    "alpaca.json": json.dumps([{"instruction": ASKED, "input": None, "output": ANSWERED}], indent=1).encode(),
    "sheet.csv": 'My prompts\r\nPrompt;Response\r\n"Où est ""ça"", alors?";Ici.\r\n;\r\n'.encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_one_conversation_in_every_format(name, tmp_path):
    (tmp_path / name).write_bytes(SAME[name])
    assert [row.messages for row in read_rows(str(tmp_path / name))] == [MESSAGES]


def test_parquet_through_datasets(tmp_path):
    pytest.importorskip("datasets")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": MESSAGES}]), tmp_path / "rows.parquet")
    assert [row.messages for row in read_rows(str(tmp_path / "rows.parquet"))] == [MESSAGES]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jsonl", f"{LINE}\n{LINE[:45]}\n{LINE}".encode(), "cut.jsonl, line 2: not valid JSON"),
        ("columns.jsonl", b'{"foo": 1}', "line 1: it has only foo"),
        ("role.json", b'[{"messages": [{"role": "cat", "content": "x"}]}]', "item 1: a message needs a role"),
        ("latin.csv", "prompt\nOù".encode("latin-1"), "line 2: not UTF-8"),
        ("comma.csv", b"prompt\na, b", "line 2: more fields"),
        ("deep.json", b"[" * 10**5, "nested too deeply"),
        ("empty.txt", b"\n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_a_broken_file_names_the_place_and_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DraftheadError, match=message):
        read_rows(str(tmp_path / name))


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_examples_hold_the_targets_own_states_and_probabilities(family, tmp_path):
    model = tiny.make_model(family)
    writer = Writer(choose_scorer(load_target(model)), (1, 4), batch_size=2, max_length=40)
    prompts = [[1, 2, 3, 4, *rest] for rest in tiny.random_prompts(5)]  # a shared beginning, which is reused
    examples = writer.answer(prompts, 8, 0, random.Random(0), math.inf) + writer.read([list(range(20))], math.inf)
    write_shard(tmp_path / "shard", examples, 0, with_states=True)
    for index, text in enumerate([*(prompt + tiny.reference(model, prompt, 8) for prompt in prompts), list(range(20))]):
        example, fresh = (
            Shard(tmp_path / "shard").read(index),
            model(torch.tensor([text[:-1]]), output_hidden_states=True),
        )
        assert example.tokens.tolist() == text
        states = torch.cat([fresh.hidden_states[1][0], fresh.hidden_states[4][0]], -1)
        torch.testing.assert_close(example.states.float(), states, atol=1e-3, rtol=1e-2)
        log_probs = fresh.logits[0, example.start - 1 :].log_softmax(-1).gather(1, example.top_ids.long())
        torch.testing.assert_close(example.top_log_probs.float(), log_probs, atol=1e-2, rtol=0)
    (tmp_path / "shard").write_bytes((tmp_path / "shard").read_bytes()[:-9])
    with pytest.raises(DraftheadError, match="damaged"):
        Shard(tmp_path / "shard")


def test_own_prompts_are_varied_and_in_the_users_turn(chat_model):
    target = load_target(chat_model)
    more = target.tokenize(" and so on")
    texts = [
        target.decode(p) for p in write_prompts(target, lambda starts: [more] * len(starts), 300, random.Random(0))
    ]
    assert all(text.startswith("u:") and text.endswith("a:") and "{" not in text for text in texts)
    assert len({text[:12] for text in texts}) > 100
    assert all(any(word in text for text in texts) for word in ("German", "Summarize", "Python", "$", "passage"))


def test_every_turn_is_answered_and_held_out_rows_are_not_trained_on(chat_model, tmp_path):
    (tmp_path / "rows.json").write_text(
        json.dumps([{"messages": [{"role": "user", "content": f"q{i}"}, MESSAGES[1], MESSAGES[0]]} for i in range(20)])
    )
    target = load_target(chat_model)
    source = UserRows(read_rows(str(tmp_path / "rows.json")), target, 2, 100, 0)
    held_out, trained = source.held_out(2, None, 0), source.round(0, 99, None, 0).prompts
    assert len(held_out) == 2 and len(trained) == 36
    assert not any(prompt in trained for prompt in held_out)
    assert target.decode(trained[1]).endswith(f"a:{ANSWERED}u:{ASKED}a:")
    assert source.round(1, 99, None, 0) is None


@pytest.mark.parametrize("row", [{"text": "w1 w2 w3 w4 w5 w6"}, {"prompt": "w1 w2"}, {"turns": ["w1", "w2"]}])
def test_training_on_a_file_needs_no_chat_template(row, toy_model, tmp_path, cli):
    (tmp_path / "rows.jsonl").write_text("\n".join([json.dumps(row)] * 4))
    words = ["--target", toy_model, "--data", tmp_path / "rows.jsonl", "--out", tmp_path / "head", "train.max_steps=2"]
    assert cli("train", "--cpu", *words)[0] == 0
    provenance = load_head(tmp_path / "head").provenance
    assert (provenance["examples"], provenance["recipe"]["data.source"]) == (3, "rows.jsonl")


def test_data_with_nothing_to_learn_is_an_error(toy_model, tmp_path, cli):
    (tmp_path / "rows.txt").write_text("w1\nw2 w3\nw4")
    status, _, errors = cli(
        "train", "--cpu", "--target", toy_model, "--data", tmp_path / "rows.txt", "--out", tmp_path / "o"
    )
    assert (status, "no example has a token to learn from" in errors) == (1, True)
