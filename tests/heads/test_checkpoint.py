import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from drafthead import DraftheadError
from drafthead.heads import kinds
from drafthead.heads.checkpoint import load_head, save_head
from drafthead.heads.config import spread_taps
from drafthead.inference import Engine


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
        (edit_bytes("model.safetensors", lambda raw: raw[:-4] + bytes([raw[-4] ^ 1]) + raw[-3:]), "checksum"),
        (edit_bytes("config.json", lambda raw: raw[:50]), "config.json is damaged"),
        (edit_config(format_version=2), "format version 2"),
        (edit_config(format=None), "not that of a drafthead head"),
        (edit_config(kind="eagel"), "Did you mean eagle"),
        (edit_config(taps=[3, 1, 2]), "ascending"),
        (edit_config(draft_vocab_size="many"), "draft_vocab_size must be"),
        (edit_config(provenance=[]), "provenance"),
        (edit_tensors(lambda tensors: tensors.pop("norm.weight")), "norm.weight is missing"),
        (edit_tensors(lambda tensors: tensors.update(extra=torch.ones(1))), "extra is unknown"),
        (edit_tensors(lambda tensors: tensors.update({"fc.weight": torch.ones(2)})), "fc.weight has shape"),
        (edit_tensors(lambda tensors: tensors["fc.weight"].fill_(torch.nan)), "fc.weight is damaged"),
        (edit_tensors(lambda tensors: tensors["vocab"].fill_(3)), "vocab is damaged"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(DraftheadError, match=message):
        load_head(folder)


def test_another_shape_is_an_error_and_other_weights_a_warning(folder):
    with pytest.raises(DraftheadError, match=r"hidden size 32\), but the target has hidden size 64"):
        Engine.from_pretrained(folder, tiny.make_model(hidden_size=64))
    with pytest.warns(UserWarning, match="other weights"):
        Engine.from_pretrained(folder, tiny.make_model(seed=1))


@pytest.mark.parametrize("layers", range(2, 40))
def test_default_taps_are_three_distinct_and_ascending(layers):
    low, middle, high = spread_taps(layers)
    assert (layers > 3) <= low < middle < high <= layers - (layers > 3)


def test_a_kind_from_another_package_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("from drafthead.heads.medusa import Medusa\nclass Mine(Medusa): pass")
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[drafthead.heads]\nmine = mine:Mine")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(kinds, "KINDS", dict(kinds.KINDS))
    assert kinds.head_class("mine").__name__ == "Mine"
    with pytest.raises(DraftheadError, match="taken"):
        kinds.register("eagle3")(kinds.head_class("mine"))
