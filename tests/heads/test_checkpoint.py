import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from drafthead import DraftheadError
from drafthead.heads import registry
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.heads.config import spread_taps
from drafthead.inference import Engine
from drafthead.targets.loading.pretrained import load_target


@pytest.fixture
def folder(tmp_path):
    save_head(tiny.random_head(tiny.make_model()), tmp_path, {})
    return tmp_path


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def edit_config(**values):
    return edit_bytes("config.json", lambda raw: json.dumps(json.loads(raw) | values).encode())


def edit_tensors(change):
    def edit(folder):
        tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (edit_bytes("model.safetensors", lambda raw: raw[:-100]), "model.safetensors is damaged"),
        (
            edit_bytes("model.safetensors", lambda raw: raw[:-4] + bytes([raw[-4] ^ 1]) + raw[-3:]),
            "checksum",
        ),
        (edit_bytes("config.json", lambda raw: raw[:50]), "config.json is damaged"),
        (edit_config(format_version=2), "format version 2"),
        (edit_config(format=None), "not that of a drafthead head"),
        (edit_config(kind="eagel"), "Did you mean eagle"),
        (edit_config(taps=[3, 1, 2]), "ascending"),
        (edit_config(draft_vocab_size="many"), "draft_vocab_size must be"),
        (edit_config(provenance=[]), "provenance"),
        (edit_tensors(lambda tensors: tensors.pop("norm.weight")), "norm.weight is missing"),
        (edit_tensors(lambda tensors: tensors.update(extra=torch.ones(1))), "extra is unknown"),
        (
            edit_tensors(lambda tensors: tensors.update({"fc.weight": torch.ones(2)})),
            "fc.weight has shape",
        ),
        (
            edit_tensors(lambda tensors: tensors["fc.weight"].fill_(torch.nan)),
            "fc.weight is damaged",
        ),
        (edit_tensors(lambda tensors: tensors["vocab"].fill_(3)), "vocab is damaged"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(DraftheadError, match=message):
        load_head(folder)


def test_another_shape_is_an_error_and_other_weights_a_warning(folder):
    with pytest.raises(
        DraftheadError, match=r"hidden size 32\), but the target has hidden size 64"
    ):
        Engine.from_pretrained(folder, tiny.make_model(hidden_size=64))
    with pytest.warns(UserWarning, match="other weights"):
        Engine.from_pretrained(folder, tiny.make_model(seed=1))


def test_a_shipped_heads_name_wins_over_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_head(tiny.random_head(tiny.make_model()), Path("smollm2-135m"), {})
    names = "smollm2-135m", "./smollm2-135m", Path("smollm2-135m")
    assert [load_head(name).head.config.target.hidden_size for name in names] == [576, 32, 32]


def test_only_an_mtp_head_of_ours_imports_transformers():
    heads = Path(__file__).parents[1] / "released/4a6f39a/heads"
    folders = [path for path in heads.iterdir() if path.name != "mtp"]
    program = (
        "import sys; from drafthead.heads.checkpoint import load_head\n"
        "print(*[load_head(name).head.config.kind for name in sys.argv[1:]], *sys.modules)"
    )
    found = subprocess.check_output([sys.executable, "-c", program, *folders], text=True).split()
    assert {"eagle3", "eagle", "medusa", "dflash"} < set(found)
    assert {"transformers", "drafthead.heads.formats"} & set(found) == set()


@pytest.mark.parametrize("layers", range(2, 40))
def test_default_taps_are_three_distinct_and_ascending(layers):
    low, middle, high = spread_taps(layers)
    assert (layers > 3) <= low < middle < high <= layers - (layers > 3)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("eagle3", {"sliding_window": 1}, "at least 2"),
        ("eagle3", {"full_attention_layers": [0]}, "needs a head.sliding_window"),
        ("dflash", {"sliding_window": 8, "full_attention_layers": [2]}, r"within 0\.\.1"),
        ("dflash", {"causal_layers": "sliding"}, "needs a head.sliding_window"),
        ("dflash2", {"conv_group_size": 5}, "must divide the hidden size"),
    ],
)
def test_options_that_do_not_fit_together_are_named(kind, options, message):
    with pytest.raises(DraftheadError, match=message):
        tiny.random_head(tiny.make_model(), kind, **options)


def test_a_head_is_continued_with_a_window_that_it_did_not_have(toy_model, tmp_path, cli):
    first = tiny.random_head(load_target(toy_model).model, vocab=12)
    save_head(first, tmp_path / "first", {})
    keys = "head.sliding_window=4 train.max_steps=1 data.max_new_tokens=4 data.held_out=1 data.tokens=12"
    words = (
        "train",
        "--cpu",
        "--target",
        toy_model,
        "--out",
        tmp_path / "second",
        f"head.init={tmp_path / 'first'}",
    )
    assert cli(*words, *keys.split())[0] == 0
    second = load_head(tmp_path / "second").head
    assert second.layer_window(0) == 4
    torch.testing.assert_close(second.fc.weight, first.fc.weight, atol=0.05, rtol=0)


def test_a_kind_from_another_package_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from drafthead.heads.medusa import Medusa\nclass Mine(Medusa): pass"
    )
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[drafthead.heads]\nmine = mine:Mine"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "REGISTERED", {})
    assert registry.head_class("mine").__name__ == "Mine"
    with pytest.raises(DraftheadError, match="taken"):
        registry.register("eagle3")(registry.head_class("mine"))
