"""A second start on a model that the kernel runs, and a model whose files change under it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import gguf_files
import tiny
from drafthead import DraftheadError
from drafthead.heads.kinds import new_head
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.kernels.cpu.build import cache_folder, library
from drafthead.targets.loading import auto as slow

pytestmark = pytest.mark.skipif(library() is None, reason="needs the CPU kernel")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
PROMPT = [5, 9, 20, 17, 3]


def saved(folder, family="llama", dtype=torch.bfloat16, seed=0, **changes):
    model = tiny.make_model(family, seed, **SIZES | changes).to(dtype)
    return tiny.save(model, folder, tiny.word_tokenizer(48))


@pytest.fixture
def slow_starts(monkeypatch):
    starts, open_target = [], slow.open_target
    monkeypatch.setattr(slow, "open_target", lambda *a: starts.append(a[0]) or open_target(*a))
    return starts


def answer(target, **options):
    engine = Engine.from_pretrained(None, target, device="cpu", **options)
    return engine.summary, engine.generate([PROMPT], 12, logprobs=2, seed=1)


@pytest.mark.parametrize(
    ("family", "dtype", "quantize"),
    [
        ("llama", torch.bfloat16, None),
        ("qwen2", torch.float32, None),
        ("qwen3", torch.float16, "int4"),
        ("mistral", torch.bfloat16, "int8"),
        ("yarn", torch.bfloat16, None),
    ],
)
def test_a_second_start_gives_the_same_bits_without_a_probe(
    family, dtype, quantize, tmp_path, slow_starts
):
    folder = saved(tmp_path, family, dtype, tie_word_embeddings=family == "qwen2")
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.7}')
    assert answer(folder, quantize=quantize) == answer(folder, quantize=quantize)
    assert slow_starts == [folder]


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_choosing_a_drafter_keeps_the_second_start_quick(family, tmp_path, slow_starts):
    folder = tiny.save(tiny.make_model(family), tmp_path)
    for _ in range(2):
        assert "drafts from prompt lookup" in load_core("auto", folder, device="cpu").summary
    assert slow_starts == [folder]


def test_a_gguf_file_is_remembered_too(tmp_path, slow_starts):
    path = tmp_path / "model.gguf"
    gguf_files.write_gguf(path, tiny.make_model(**SIZES))
    assert answer(path) == answer(path)
    assert slow_starts == [path]


def test_the_stock_model_is_loaded_only_when_it_is_asked_for(tmp_path, slow_starts):
    folder = saved(tmp_path)
    _, (done,) = answer(folder)
    target = load_core(None, folder, device="cpu").target
    assert len(slow_starts) == 1
    assert tiny.reference(target.as_hf().model, PROMPT, 12) == done.token_ids


@pytest.mark.parametrize("change", ["config", "weights", "record"])
def test_a_record_does_not_outlive_its_files(change, tmp_path, slow_starts):
    folder = saved(tmp_path / "model")
    answer(folder)
    if change == "config":
        path = tmp_path / "model" / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.5}))
    elif change == "weights":
        saved(folder, seed=1)
    else:
        for record in (cache_folder() / "targets").iterdir():
            record.write_text(record.read_text()[:-99])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert answer(folder)[1][0].token_ids == tiny.reference(model, PROMPT, 12)
    assert len(slow_starts) == 2


def test_the_second_generate_imports_no_modelling_code_and_asks_no_hub():
    load_core("smollm2-135m", device="cpu")
    code = (
        "import socket, sys; socket.socket.connect = None\n"
        "from drafthead.cli import main\n"
        "assert main(['generate', 'Name a river.', '--device', 'cpu', '--max-new-tokens', '4']) == 0\n"
        "print([name for name in sys.modules if name.endswith(('modeling_utils', 'torch._dynamo'))])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[]", done.stderr
    assert done.stderr.startswith("loading the head smollm2-135m\n")


@pytest.mark.parametrize(
    ("family", "dtype", "quantize"),
    [
        ("llama", torch.bfloat16, None),
        ("llama", torch.float32, None),
        ("llama", torch.bfloat16, "int8"),
        ("phi3", torch.float32, None),
    ],
)
@pytest.mark.parametrize("start", [1, 2])
def test_writing_over_a_loaded_checkpoint_changes_no_answer(
    family, dtype, quantize, start, tmp_path
):
    folder, other = (saved(tmp_path / str(seed), family, dtype, seed) for seed in (0, 1))
    for _ in range(start):
        core = load_core(None, folder, device="cpu", quantize=quantize)
    head = new_head("eagle3", core.target, 24).bind(core.target).freeze(torch.float32)
    core = core.with_drafter(head_drafter(head, core.target), tree_nodes=4)
    before = Engine(core).generate([PROMPT], 12, logprobs=2)
    shutil.copyfile(
        os.path.join(other, "model.safetensors"), os.path.join(folder, "model.safetensors")
    )
    assert Engine(core).generate([PROMPT], 12, logprobs=2) == before
    if family == "llama":
        with pytest.raises(
            DraftheadError, match=r"model\.safetensors has changed since it was loaded"
        ):
            core.target.as_hf()
