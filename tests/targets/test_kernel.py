"""The native kernel against torch in float64 and against transformers, and what happens where it
cannot be built.
"""

import pytest
import torch

import tiny
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.kernels.cpu import build, linear
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target

pytestmark = pytest.mark.skipif(build.compiler() is None, reason="needs a C++ compiler")


def forget():
    build.library.cache_clear()
    cpu.available.cache_clear()
    linear._works.cache_clear()


@pytest.fixture
def rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("DRAFTHEAD_CACHE", str(tmp_path))
    forget()
    yield tmp_path
    forget()


def test_inputs_that_do_not_fit_never_reach_the_kernel():
    for x in torch.ones(7), torch.ones(8, dtype=torch.float16):
        with pytest.raises(RuntimeError, match="expected contiguous"):
            cpu.Matrix(torch.ones(3, 8))(x)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("family", "heads", "kv_heads"), [("llama", 12, 1), ("qwen2", 2, 2), ("qwen3", 6, 2)]
)
@torch.inference_mode()
def test_long_ragged_rows_equal_plain_forwards(family, heads, kv_heads, threads, request):
    torch.set_num_threads(threads)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 24,
        "hidden_size": 36,
    }
    model = tiny.make_model(family, max_position_embeddings=1024, num_hidden_layers=2, **sizes)
    backend, texts = (
        choose_backend(load_target(model)),
        [torch.randint(48, (n,)).tolist() for n in (530, 4, 131)],
    )
    assert "native" in backend.summary
    batch = HostBatch(KVSequence.several([len(text) for text in texts]))
    backend.prefill_together(batch, [text[:-3] for text in texts], ())
    chain = torch.ones(3, 3, 3, dtype=torch.bool).tril()
    logits, states = backend.verify(
        batch, torch.tensor([text[-3:] for text in texts]), chain, (1, 2)
    )
    for row, text in enumerate(texts):
        fresh = model(torch.tensor([text]), output_hidden_states=True)
        torch.testing.assert_close(logits[row], fresh.logits[0, -3:], atol=3e-4, rtol=1e-4)
        torch.testing.assert_close(
            states[row], torch.cat(fresh.hidden_states[1:], -1)[0, -3:], atol=3e-4, rtol=1e-4
        )


def test_it_is_built_once_and_again_if_the_cached_file_is_damaged(rebuilt, monkeypatch):
    command = [*build.compiler(), "-w"]
    monkeypatch.setattr(build, "FLAGS", ("-std=gnu++17",))  # quick to build
    path = build._build(command, rebuilt)
    whole, written = path.read_bytes(), path.stat().st_mtime_ns
    assert build._build(command, rebuilt).stat().st_mtime_ns == written
    path.write_bytes(whole[: len(whole) // 2])
    mended = build._build(command, rebuilt)
    assert list(rebuilt.iterdir()) == [mended]
    assert mended.stat().st_size == len(whole)
    assert build._load(mended).instruction_set()


@pytest.mark.parametrize("slow", [False, True])
def test_on_other_processors_the_kernel_is_chosen_only_if_it_is_faster_than_torch(
    monkeypatch, request, slow
):
    monkeypatch.setattr(cpu, "instruction_set", lambda: "portable")
    monkeypatch.setattr(
        cpu, "_best_seconds", lambda product, x: 1 if isinstance(product, cpu.Matrix) != slow else 2
    )
    forget()
    request.addfinalizer(forget)
    assert isinstance(linear.pack(torch.ones(4, 4)), cpu.Matrix) != slow


@pytest.mark.parametrize(("compiler", "warned"), [("no-such-compiler", 0), ("false", 1)])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_without_a_compiler_that_works_torch_does_the_work(
    rebuilt, monkeypatch, recwarn, compiler, warned, family
):
    monkeypatch.setenv("CXX", compiler)
    model = tiny.make_model(family)
    engine = tiny.engine_with(
        model, head_drafter(tiny.random_head(model).freeze(torch.float32), load_target(model))
    )
    assert ("torch forward" in engine.summary) == (family != "gpt2")
    assert tiny.ids(engine.generate([[1, 2, 3], [4]], 20)) == [
        tiny.reference(model, p, 20) for p in ([1, 2, 3], [4])
    ]
    assert (
        sum("cannot build the CPU kernel" in str(warning.message) for warning in recwarn) == warned
    )
    assert not list(rebuilt.iterdir())
