"""Every bundled recipe runs. Those for large targets get a shrunken model of their family."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import drafthead.recipes
import fake_vllm
import tiny
from drafthead.heads.checkpoint import load_head
from drafthead.inference import Engine
from drafthead.training.recipe import load_recipe
from gguf_files import mtp_tensors
from launching import MISHAPS, launch

RECIPES = Path(drafthead.recipes.__file__).parent
LARGE = {
    "llama-3.1-8b": "llama",
    "llama-3.3-70b": "llama",
    "qwen3-8b": "qwen3",
    "qwen3.5-eagle3": "qwen3_5",
    "qwen3.5-dflash": "qwen3_5",
    "qwen3.5-mtp": "qwen3_5",
    "gemma-4": "gemma4",
    "qwen3.5-moe-vllm": "qwen3_5_moe",
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
CHANGES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "gemma4": {"vocab_size_per_layer_input": 257},
    "qwen3_5": {"mtp_num_hidden_layers": 1},
}


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in RECIPES.glob("*.yaml")} - {*LARGE, "smolvlm-256m"})
)
def test_recipes_for_small_targets_run(train, name):
    out = train(
        "out", name, "train.max_steps=2", "quantize=null", "head.init=null", "data.writer=null"
    )
    assert load_head(out).head.config.kind == (load_recipe(name).head.kind or "eagle3")


def shrunken(family, folder):
    model = tiny.make_model(family, vocab_size=257, eos_token_id=256, **CHANGES.get(family, {}))
    tiny.save(model, folder, tiny.byte_tokenizer())
    if family == "qwen3_5":
        weights = load_file(folder / "model.safetensors")
        weights |= mtp_tensors(model.state_dict(), 3)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model


def test_recipes_for_large_targets_run_under_accelerate_launch(cli, short, jsonl, tmp_path):
    models = {family: shrunken(family, tmp_path / family) for family in {*LARGE.values()}}
    rows = jsonl({"turns": [f"q{index}", "more"]} for index in range(4))
    keys = [*short, "--data", rows, "train.max_steps=2", "data.max_new_tokens=4"]
    runs = {
        name: [name, "--target", f"{tmp_path}/{family}", "--out", f"{tmp_path}/out-{name}", *keys]
        for name, family in LARGE.items()
    }
    with fake_vllm.running(models["qwen3_5_moe"], "qwen3_5_moe") as server:
        served = runs["qwen3.5-moe-vllm"]
        served += [f"data.server.url={server.url}", f"data.server.states={tmp_path}/states"]
        served += ["head.intermediate_size=48"]
        server.start_as(cli("train", "--dry-run", *served)[1])
        result = launch("two-cpu.yaml", MISHAPS, "each", json.dumps([*runs.values()]))
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("processes: 2") == len(LARGE) and server.seen

    for name, family in LARGE.items():
        out = tmp_path / f"out-{name}"
        (done,) = Engine.from_pretrained(out, device="cpu").generate([[1, 2]], 12)
        assert done.token_ids == tiny.reference(models[family], [1, 2], 12)
        kind = load_recipe(name).head.kind or "mtp"
        assert load_head(out).head.config.kind == kind
