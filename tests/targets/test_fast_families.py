"""What each family with a reader gets in the CPU kernel: equal bits, and weights left in their files."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from drafthead.inference import Engine
from drafthead.inference.loading import load_core
from drafthead.inference.spec_decode.tree import Tree
from drafthead.targets.backends.cpp import CppBackend
from drafthead.targets.backends.load import load_backend
from drafthead.targets.backends.select import logit_error
from drafthead.targets.kernels.cpu import build
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading import auto
from drafthead.targets.loading.mapped import MappedTarget
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.models.families import READERS

pytestmark = pytest.mark.skipif(build.compiler() is None, reason="needs a C++ compiler")
families = pytest.mark.parametrize("family", tiny.FAST_FAMILIES)


def test_every_reader_has_a_tiny_model():
    assert {tiny.FAMILIES[family][0] for family in tiny.FAST_FAMILIES} == set(READERS)


@pytest.mark.parametrize("quantize", [None, "int4"])
@families
@torch.inference_mode()
def test_a_node_has_the_bits_of_a_plain_prefill_whatever_its_siblings_hold(family, quantize):
    backend = load_backend(tiny.quantizable_model(family), quantize=quantize)
    assert isinstance(backend, CppBackend)
    torch.manual_seed(0)
    lengths, size = (70, 1, 33), 14
    texts = [torch.randint(48, (length,)).tolist() for length in lengths]
    batch = HostBatch(KVSequence.several([length + 4 * size for length in lengths]))
    backend.prefill_together(batch, texts, ())
    for threads in 3, 1, 2:
        torch.set_num_threads(threads)
        parents = [[int(torch.randint(max(node, 1), ())) for node in range(size)] for _ in texts]
        tree = Tree(torch.randint(48, (len(texts), size)), torch.tensor(parents))
        logits = backend.verify(batch, tree.tokens, tree.mask, ()).logits
        torch.set_num_threads(1)
        paths = [mask[-threads].nonzero()[:, 0].tolist() for mask in tree.mask]
        for row, path in enumerate(paths):
            texts[row] += tree.tokens[row, path].tolist()
            alone = backend.prefill(KVSequence.alone(len(texts[row])), texts[row], (), len(path))
            assert torch.equal(logits[row, path], alone.logits[0])
        backend.commit(batch, paths)
        if backend.recurrent:  # a snapshot holds the path that has yet to be replayed
            batch.sequences[0].state = copy.deepcopy(batch.sequences[0].state)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2"])
@torch.inference_mode()
def test_nan_in_a_sibling_reaches_no_recurrent_state(family, monkeypatch):
    kind = tiny.FAMILIES[family][2]["layer_types"][0]
    model = tiny.make_model(family, layer_types=[kind] * 4)
    model.get_input_embeddings().weight[47] = torch.nan
    backend = CppBackend(load_target(model))
    _, batch = tiny.prefill(backend, [1, 2, 3])
    tree = Tree(torch.tensor([[4, 47, 5, 47, 6]]), torch.tensor([[0, 0, 0, 2, 2]]))
    backend.verify(batch, tree.tokens, tree.mask, ())
    backend.commit(batch, [[0, 2, 4]])
    after = backend.verify(batch, torch.tensor([[7]]), tree.mask[:, :1, :1], ()).logits
    assert torch.equal(after, tiny.prefill(backend, [1, 2, 3, 4, 5, 6, 7])[0].logits)


@families
@torch.inference_mode()
def test_a_long_text_equals_transformers(family):
    """It passes the window, a run of the recurrence, and the tokens that share an expert's read."""
    model = tiny.make_model(family, max_position_embeddings=512)
    text = torch.randint(48, (300,), generator=torch.Generator().manual_seed(0))
    got = CppBackend(load_target(model)).prefill(KVSequence.alone(300), text.tolist(), (), 40)
    assert logit_error(got.logits, model(text[None], use_cache=False).logits[:, -40:]) < 2e-5


@families
def test_a_checkpoint_is_mapped_and_starts_again_without_transformers_model(
    family, tmp_path, monkeypatch
):
    model = tiny.make_model(family, tie_word_embeddings=len(family) % 2 == 0).bfloat16()
    folder = tiny.save(model, tmp_path)
    original = load_target(folder, "float32", "cpu")
    prompt = [5, 9, 2, 30]
    expected = tiny.reference(original.model, prompt, 16)
    for _ in range(2):
        core = load_core("lookup", folder, device="cpu")
        target = core.target
        assert isinstance(target, MappedTarget)
        assert tiny.ids(Engine(core).generate([prompt], 16)) == [expected]
        assert target.sample_weights() == original.sample_weights()
        assert torch.equal(target.embed(torch.tensor(prompt)), original.embed(torch.tensor(prompt)))
        monkeypatch.setattr(auto, "open_target", None)
    monkeypatch.undo()
    assert tiny.reference(target.as_hf().model, prompt, 16) == expected


def test_a_token_that_rounding_sends_to_another_expert_does_not_fail_the_probe(tmp_path):
    folder = tiny.save(tiny.quantizable_model("gemma4_moe").bfloat16(), tmp_path)
    assert isinstance(load_backend(folder, quantize="int8"), CppBackend)


def test_vectors_that_a_file_keeps_in_float32_are_not_rounded(tmp_path):
    model = tiny.make_model("qwen3_5")
    tiny.save(copy.deepcopy(model).bfloat16(), tmp_path)
    file = tmp_path / "model.safetensors"
    exact = model.model.layers[0].linear_attn.A_log
    tensors = {
        name: exact if name.endswith("0.linear_attn.A_log") else one.clone()
        for name, one in load_file(file).items()
    }
    save_file(tensors, file)
    target = load_backend(tmp_path, device="cpu").target
    assert torch.equal(target.vector(target.spec.layers[0].delta_net.a_log), exact)
    assert target.packed(target.spec.lm_head).format == "bfloat16"
