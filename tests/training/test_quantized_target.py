"""Training on a target whose only copy is in the CPU kernel."""

import json

import pytest
import torch

import tiny
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.spec_decode.cpp_heads import CppStep
from drafthead.targets.kernels.cpu.build import library
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.pretrained import load_target
from drafthead.training import run
from drafthead.training.data.store import Shard
from gguf_files import write_gguf

pytestmark = pytest.mark.skipif(library() is None, reason="needs the CPU kernel")

SIZES = {"vocab_size": 12, "intermediate_size": 64, "head_dim": 8, "max_position_embeddings": 48}


@pytest.fixture
def toy_model(tmp_path):
    return tiny.save(
        tiny.make_model(**SIZES).bfloat16(), tmp_path / "model", tiny.word_tokenizer(12)
    )


@pytest.fixture(autouse=True)
def no_full_copy(monkeypatch):
    monkeypatch.setattr(MappedTarget, "as_hf", None)


def origin(store):
    return json.loads((store / "data.json").read_text())["origin"]


def log_probs(store):
    return Shard(store / "held-out.safetensors").read(0).top_log_probs


def test_a_store_from_float32_weights_serves_the_mapped_target(train, tmp_path, monkeypatch):
    keys = "train.max_steps=2", f"data.store={tmp_path / 'store'}"
    with monkeypatch.context() as patch:
        patch.setattr(run, "open_target", lambda name, *_: load_target(name, device="cpu"))
        plain = train("plain", *keys)
    mapped = train("mapped", *keys)
    assert load_head(mapped).head.config == load_head(plain).head.config
    torch.testing.assert_close(
        load_head(mapped).head.state_dict(), load_head(plain).head.state_dict()
    )


def test_data_from_a_quantized_target_is_its_own_and_its_store_says_so(train, tmp_path):
    stores = {format: tmp_path / f"store-{format}" for format in ("null", "int4")}
    for format, store in stores.items():
        train(format, "train.max_steps=2", f"quantize={format}", f"data.store={store}")
    assert " in int4 on cpu" in train.errors
    assert origin(stores["int4"]) == origin(stores["null"]) | {"quantize": "int4"}
    assert not torch.equal(log_probs(stores["int4"]), log_probs(stores["null"]))
    assert "for another quantize" in train(
        "mixed", "quantize=int8", f"data.store={stores['int4']}", status=1
    )
    assert "cannot be sharded" in train("sharded", "quantize=int8", "shard_target=true", status=1)


def test_a_head_trains_on_a_gguf_file(train, tmp_path):
    write_gguf(tmp_path / "m.gguf", tiny.make_model(**SIZES))
    out = train("head", "train.max_steps=2", "data.states=online", "--target", tmp_path / "m.gguf")
    assert load_head(out).target_name == str(tmp_path / "m.gguf")
    assert origin(out / "checkpoints/data")["quantize"] == "int8"


@pytest.mark.parametrize(
    ("family", "kind", "quantize"),
    [
        ("qwen3_5_moe", "mtp", "int8"),
        ("qwen3_5", "eagle3", "null"),
        ("gemma3", "dflash2", "int8"),
        ("gemma4", "dspark", "null"),
        ("lfm2", "eagle", "int8"),
    ],
)
def test_a_head_trains_on_a_hybrid_or_windowed_family(
    family, kind, quantize, train, tmp_path, caplog
):
    folder = tiny.save(tiny.quantizable_model(family, vocab_size=12), tmp_path / family)
    keys = f"head.kind={kind}", f"quantize={quantize}", "train.max_steps=2", "data.tokens=60"
    out = train("head", *keys, "--target", folder)
    assert "verifies trees" in train.errors and "is not used" not in caplog.text
    options = {"device": "cpu", "quantize": None if quantize == "null" else quantize}
    core = load_core(out, tree_nodes=5, **options)
    assert isinstance(core.drafter.step, CppStep)
    plain, drafted = (Engine(one).generate([[1, 2]], 12) for one in (core.without_drafter(), core))
    assert tiny.ids(drafted) == tiny.ids(plain)
