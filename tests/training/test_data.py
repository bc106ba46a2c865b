"""From rows to examples."""

import json
import math
import random
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.targets.backends import hf
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.pretrained import load_target
from drafthead.training import run
from drafthead.training.data.generation.local_teacher import LocalTeacher
from drafthead.training.data.generation.prompts import write_prompts
from drafthead.training.data.generation.turns import Text
from drafthead.training.data.store import Shard, write_shard


def talk(*texts):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]


def written(out, pattern="round-*"):
    shards = [Shard(path) for path in sorted((out / "checkpoints/data").glob(pattern))]
    return [shard.read(index) for shard in shards for index in range(len(shard))]


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_examples_hold_the_targets_own_states_and_probabilities(family, tmp_path, monkeypatch):
    monkeypatch.setattr("drafthead.training.data.generation.local_teacher._PIECE", 6)
    model = tiny.make_model(family)
    teacher = LocalTeacher(choose_backend(load_target(model)), (1, 4), batch_size=2, max_length=40)
    # A shared beginning, which is reused.
    prompts = [[1, 2, 3, 4, *rest] for rest in tiny.random_prompts(5)]
    examples = [*teacher.answer(prompts, 8, 0, random.Random(0), math.inf).values()]
    # So do these, of which one has all of its prompt in common with the one before.
    given = [Text(list(range(20)), 3), Text([*range(9), 5, 6], 10), Text([*range(7), 9, 1], 4)]
    examples += teacher.read(given, math.inf)
    write_shard(tmp_path / "shard", examples, 0, with_states=True)
    for index, text in enumerate(
        [
            *(prompt + tiny.reference(model, prompt, 8) for prompt in prompts),
            *(g.tokens for g in given),
        ]
    ):
        example, fresh = (
            Shard(tmp_path / "shard").read(index),
            model(torch.tensor([text[:-1]]), output_hidden_states=True),
        )
        assert example.tokens.tolist() == text
        states = torch.cat([fresh.hidden_states[1][0], fresh.hidden_states[4][0]], -1)
        torch.testing.assert_close(example.states.float(), states, atol=1e-3, rtol=1e-2)
        log_probs = (
            fresh.logits[0, example.start - 1 :].log_softmax(-1).gather(1, example.top_ids.long())
        )
        torch.testing.assert_close(example.top_log_probs.float(), log_probs, atol=1e-2, rtol=0)
    whole = (tmp_path / "shard").read_bytes()
    (tmp_path / "shard").write_bytes(whole[:-9])
    with pytest.raises(DraftheadError, match="damaged"):
        Shard(tmp_path / "shard")
    at = whole.index(example.states[-1].view(torch.uint8).numpy().tobytes())
    (tmp_path / "shard").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    with pytest.raises(DraftheadError, match="checksum of its states"):
        Shard(tmp_path / "shard").read(index)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "lfm2"])
def test_states_of_packed_texts_equal_those_of_each_alone(family, monkeypatch):
    monkeypatch.setattr(hf, "_PACK", 20)
    model, texts = tiny.make_model(family), [*tiny.random_prompts(6), list(range(30)), [5]]
    for text, states in zip(
        texts, choose_backend(load_target(model)).hidden_states(texts, (1, 4)), strict=True
    ):
        alone = model(torch.tensor([text]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(
            states, torch.cat([alone[1][0], alone[4][0]], -1), atol=1e-4, rtol=1e-4
        )


def test_own_prompts_are_varied_and_in_the_users_turn(chat_model):
    target = load_target(chat_model)
    more = target.tokenize(" and so on")
    texts = [
        target.decode(p)
        for p in write_prompts(target, lambda starts: [more] * len(starts), 300, random.Random(0))
    ]
    assert all(text.startswith("u:") and text.endswith("a:") and "{" not in text for text in texts)
    assert len({text[:12] for text in texts}) > 100
    assert all(
        any(word in text for text in texts)
        for word in ("German", "Summarize", "Python", "$", "passage")
    )


def test_the_target_rewrites_every_turn_behind_its_own_answers(train, chat_model, jsonl):
    call = {"role": "assistant", "content": "CALL"}, {"role": "tool", "content": "42"}
    rows = [{"messages": talk(f"q{index}", "OLD", "more", "OLD")} for index in range(4)]
    rows += [{"turns": ["q4", "more"]}, {"messages": [*talk("q5"), *call]}]
    out = train("out", "--target", chat_model, "--data", jsonl(rows), "train.max_steps=1", "seed=1")
    target, expected = load_target(chat_model), {}
    for index in range(6):
        first = Template(target).encode(f"q{index}")
        answer = tiny.reference(target.model, first, 10)
        second = Template(target).encode(
            [*talk("q5"), *call] if index == 5 else talk(f"q{index}", target.decode(answer), "more")
        )
        expected[tuple(first)] = [first + answer, second + tiny.reference(target.model, second, 10)]
    (held_out,) = written(out, "held-out*")
    assert (
        expected.pop(tuple(held_out.tokens[: held_out.start].tolist()))
        not in list(expected.values())[-2:]
    )
    assert sorted(e.tokens.tolist() for e in written(out)) == sorted(
        t for texts in expected.values() for t in texts
    )


def test_the_datas_own_answers_are_kept_on_request_and_cuts_are_counted(train, chat_model, jsonl):
    rows = [
        {"messages": talk("q", "first", "r", "second")},
        {"prompt": "p" * 50, "response": "x" * 50},
        {"prompt": "?"},
    ]
    words = [
        "--data",
        jsonl(rows * 4),
        "data.answers=data",
        "data.max_length=40",
        "data.held_out=1",
    ]
    out = train("out", "--target", chat_model, *words, "train.max_steps=1")
    decode = load_target(chat_model).tokenizer.decode
    assert {(decode(e.tokens[: e.start]), decode(e.tokens[e.start :])) for e in written(out)} == {
        ("u:q<end>a:", "first<end>"),
        ("u:q<end>a:first<end>u:r<end>a:", "second<end>"),
        ("p" * 17 + "<end>a:", "x" * 20),
    }
    counts = dict(re.findall(r"; (\w+ \w+): [^(]+\((\d+) times\)", train.errors))
    assert counts.keys() == {"answers cut", "prompts cut", "rows dropped"} and {
        *counts.values()
    } <= {"3", "4"}


def test_the_data_command_marks_spans_counts_tokens_and_prints_text_as_text(chat_model, jsonl, cli):
    path = jsonl(
        [{"messages": talk("a\x1b[2J", "bc", "d", "e")}, {"prompt": "\x9bf"}, {"text": "ghi"}, {}]
    )
    status, shown, _ = cli("data", path, "--target", chat_model, "--color", "always")
    assert "u:a\\x1b[2J<end>a:\x1b[32mbc<end>\x1b[0mu:d<end>a:\x1b[32me<end>\x1b[0m" in shown
    assert (status, "line 1 (examples: 2, tokens: 34, supervised: 5)" in shown) == (0, True)
    assert (
        "rows: 3, examples: 4, tokens: 45, supervised: 7" in shown
        and "rows dropped: empty (once)" in shown
    )
    assert "g⟦hi⟧" in cli("data", path, "--target", chat_model)[1]
    assert "\\u009bf" in cli("data", path, "--json")[1]


@pytest.mark.parametrize(
    ("row", "cause"), [({"foo": 1}, "it has only foo"), ({"system": "s", "prompt": "p"}, "no sys")]
)
def test_a_broken_row_stops_the_run_before_the_weights_load(
    row, cause, train, jsonl, tmp_path, monkeypatch
):
    strict = (
        "{{ raise_exception('no system') if messages[0].role == 'system' }}" + tiny.CHAT_TEMPLATE
    )
    model = tiny.save(
        tiny.make_model(vocab_size=257), tmp_path / "model", tiny.byte_tokenizer(strict)
    )
    words = ["--target", model, "--data", jsonl([{"prompt": "a"}, row]), "train.max_steps=1"]
    with monkeypatch.context() as patch:
        patch.delattr(run, "open_target")
        assert re.search(f"rows.jsonl, line 2: .*{cause}", train("deep/out", *words, status=1))
    assert not (tmp_path / "deep").exists()
    train("out", *words, "data.skip_broken=true")
    assert "read 1 rows; rows dropped" in train.errors


def test_a_store_is_refused_for_other_data_another_template_or_an_adapter(
    train, chat_model, jsonl, tmp_path
):
    model, rows = (
        shutil.copytree(chat_model, tmp_path / "model"),
        [{"prompt": "a"}, {"prompt": "b"}],
    )
    words = [
        "--target",
        model,
        "--data",
        jsonl(rows),
        f"data.store={tmp_path / 'store'}",
        "train.max_steps=1",
    ]
    train("first", *words)
    assert "another data.template" in train("out", *words, "data.template.loud=true", status=1)
    lora = LoraConfig(
        target_modules=["down_proj"], layers_to_transform=[0], init_lora_weights=False
    )
    get_peft_model(load_target(model).model, lora).save_pretrained(tmp_path / "adapter")
    assert "another weights" in train("out", *words, "--target", tmp_path / "adapter", status=1)
    jsonl([*rows, {"prompt": "c"}])
    assert "another data." in train("out", *words, status=1)
    tiny.byte_tokenizer("!" + tiny.CHAT_TEMPLATE).save_pretrained(model)
    assert "another tokenizer or chat template" in train("out", *words, status=1)


def test_a_head_for_a_target_with_an_adapter_learns_from_the_adapted_model(
    train, toy_model, tmp_path
):
    torch.manual_seed(0)
    base = load_target(toy_model, device="cpu").model
    plain = tiny.reference(base, [1, 2], 10)
    adapted = get_peft_model(
        base, LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    ).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    out = train("out", "--target", tmp_path / "adapter", "train.max_steps=2")
    for example in written(out)[:4]:
        prompt, answer = (
            example.tokens[: example.start].tolist(),
            example.tokens[example.start :].tolist(),
        )
        assert tiny.reference(adapted.get_base_model(), prompt, 10) == answer
    (done,) = Engine.from_pretrained(out, device="cpu").generate([[1, 2]], 10)
    assert done.token_ids == tiny.reference(adapted.get_base_model(), [1, 2], 10) != plain


@pytest.mark.parametrize(
    "row", [{"text": "w1 w2 w3 w4 w5 w6"}, {"prompt": "w1 w2"}, {"turns": ["w1", "w2"]}]
)
def test_training_on_a_file_needs_no_chat_template(row, toy_model, tmp_path, cli):
    (tmp_path / "rows.jsonl").write_text("\n".join([json.dumps(row)] * 4))
    words = [
        "--target",
        toy_model,
        "--data",
        tmp_path / "rows.jsonl",
        "--out",
        tmp_path / "head",
        "train.max_steps=2",
    ]
    assert cli("train", "--cpu", *words)[0] == 0
    provenance = load_head(tmp_path / "head").provenance
    assert (provenance["examples"], provenance["recipe"]["data.source"]) == (
        3 + 3 * ("turns" in row),
        "rows.jsonl",
    )


def test_data_with_nothing_to_learn_is_an_error(toy_model, tmp_path, cli):
    (tmp_path / "rows.txt").write_text("w1\nw2 w3\nw4")
    status, _, errors = cli(
        "train",
        "--cpu",
        "--target",
        toy_model,
        "--data",
        tmp_path / "rows.txt",
        "--out",
        tmp_path / "o",
    )
    assert (status, "no example has a token to learn from" in errors) == (1, True)


def test_a_small_model_writes_the_text_and_the_target_gives_the_probabilities(
    train, stopped, toy_model, chat_model, tmp_path
):
    small = tiny.make_model(seed=1, vocab_size=12, max_position_embeddings=48)
    folder = tiny.save(small, tmp_path / "small", tiny.word_tokenizer(12))
    out = train("out", "train.max_steps=1", f"data.writer={folder}")
    model = load_target(toy_model).model
    for pattern, author in ("round-*", small), ("held-out*", model):
        for example in written(out, pattern)[:3]:
            prompt, answer = (
                part.tolist() for part in example.tokens.tensor_split([example.start])
            )
            assert answer == tiny.reference(author, prompt, 10)
            best = model(example.tokens[None, :-1]).logits[0, example.start - 1 :].argmax(-1)
            assert example.top_ids[:, 0].tolist() == best.tolist()
    words = "cut", "train.max_steps=3", f"data.writer={folder}"
    stopped(*words)
    (shard,) = (tmp_path / "cut/checkpoints/data").glob("round-00000*")
    shard.unlink()
    rewritten = [example.tokens.tolist() for example in written(train(*words))]
    assert rewritten == [example.tokens.tolist() for example in written(out)]
    assert "another tokenizer" in train("other", f"data.writer={chat_model}", status=1)
