"""Speculative decoding of a target whose only copy is in the CPU kernel."""

import json
import warnings

import pytest
import torch

import tiny
from drafthead import DraftheadError
from drafthead.heads.checkpoint import save_head
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.loading.mapped import MappedTarget
from gguf_files import write_gguf

pytestmark = pytest.mark.skipif(not cpu.available(), reason="needs the CPU kernel")

# Few tokens, so that random drafts are often right.
SIZES = {"vocab_size": 12, "intermediate_size": 64, "head_dim": 8}
PROMPTS = tiny.random_prompts(9, vocab=12, longest=40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a model, the same as a GGUF file, and a head made for the original."""
    folder = tmp_path_factory.mktemp("quantized")
    model = tiny.make_model(**SIZES).bfloat16()
    tiny.save(model, folder / "model", tiny.word_tokenizer(12))
    write_gguf(folder / "q8_0.gguf", model.float())
    save_head(tiny.random_head(model, vocab=12), folder / "head", {})
    return folder


@pytest.mark.parametrize("temperature", [0, 0.9])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_drafted_output_is_the_quantized_targets_plain_output_at_any_batch_size(
    folder, format, temperature
):
    options = {"max_new_tokens": 40, "temperature": temperature, "seed": 5, "logprobs": 2}
    plain = Engine.from_pretrained(None, folder / "model", quantize=format).generate(
        PROMPTS, batch_size=1, **options
    )
    with warnings.catch_warnings(action="error"):
        engine = Engine.from_pretrained(
            folder / "head", folder / "model", tree_nodes=9, quantize=format
        )
    assert f" in {format} on cpu" in engine.summary
    for batch_size in 1, 4, 9:
        drafted = engine.generate(PROMPTS, batch_size=batch_size, **options)
        assert tiny.ids(drafted) == tiny.ids(plain)
        assert [done.logprobs for done in drafted] == [done.logprobs for done in plain]
        assert sum(done.steps for done in drafted) < 0.9 * sum(done.steps for done in plain)


def test_a_gguf_file_generates_what_quantizing_the_original_does(folder):
    def generate(target, **options):
        engine = Engine.from_pretrained(
            folder / "head", folder / target, dtype="float32", device="cpu", tree_nodes=5, **options
        )
        return [done.logprobs for done in engine.generate(PROMPTS, 20, logprobs=1)]

    assert generate("q8_0.gguf") == generate("model", quantize="int8") != generate("model")


def test_decoding_makes_no_float32_copy_and_the_head_runs_in_the_kernel(folder, monkeypatch):
    monkeypatch.setattr(MappedTarget, "as_hf", None)
    plain = load_core(folder / "head", tiny.make_model(**SIZES).bfloat16().float())
    for target in "model", "q8_0.gguf":
        core = load_core(folder / "head", folder / target, device="cpu")
        assert torch.float32 not in {
            weight.dtype for weight in core.target.model.parameters() if weight.ndim == 2
        }
        assert type(core.drafter) is type(plain.drafter)
        Engine(core).generate(PROMPTS, 5)


def test_a_model_that_is_changed_after_it_was_quantized_is_noticed():
    model = tiny.make_model(**SIZES)
    engine = Engine.from_pretrained(None, model, quantize="int8")
    model.lm_head.weight.mul_(2)
    with pytest.raises(DraftheadError, match="have changed"):
        engine.generate(PROMPTS, 5)


def test_audit_and_bench_compare_with_a_stock_model(folder, cli, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("a baseline ran on the slow mapped model")

    words = (
        "--head",
        folder / "head",
        "--target",
        folder / "model",
        "--quantize",
        "int4",
        "--max-new-tokens",
        6,
    )
    words += "--every", 8
    stock = MappedTarget.as_hf

    def stock_alone(target):
        copy = stock(target)
        target.model.forward = refuse
        return copy

    monkeypatch.setattr(MappedTarget, "as_hf", stock_alone)
    status, out, errors = cli("audit", *words, "--samples", 50)
    assert status == 0, out + errors
    assert "ok      quantized output" in out
    status, _, errors = cli(
        "bench", *words, "--against", "transformers", "--json", tmp_path / "bench.json"
    )
    assert status == 0, errors
    assert " in int4 " in json.loads((tmp_path / "bench.json").read_text())["engine"]
