"""The training pass of a GPU, against the plain one.

flex_attention has no backward on a CPU, so most tests put a dense stand-in in the kernel's place.
"""

from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as torch_flex
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from drafthead.targets.backends import torch as torch_backend
from drafthead.targets.kernels.select import REFERENCE
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.collate import collate
from drafthead.training.data.store import Example
from drafthead.training.objective import flex_attention, kernels, unroll
from drafthead.training.objective.flex_attention import (
    FlexAttentionWithFallback,
    FlexDraftAttention,
)
from drafthead.training.objective.kernels import checked_kernels, gradients
from drafthead.training.objective.losses import Objective
from drafthead.training.objective.unroll import REFERENCE_KERNELS
from drafthead.training.recipe import TrainRecipe
from drafthead.training.statistics import true_token_ranks

MODEL = tiny.make_model()
TARGET = load_target(MODEL)
RECIPE = TrainRecipe(depth=4, depth_decay=0.8, follow_top=12)
FLEX = replace(REFERENCE_KERNELS, attention=FlexAttentionWithFallback)
HEADS = {
    "eagle3": ("eagle3", {}),
    "eagle3, window": ("eagle3", {"sliding_window": 2}),
    "eagle3, two layers": (
        "eagle3",
        {"num_layers": 2, "sliding_window": 11, "full_attention_layers": [1]},
    ),
    "eagle": ("eagle", {}),
    "medusa": ("medusa", {}),
    "mtp": ("mtp", {}),
    "mtp for each depth": ("mtp", {"modules": 3, "sliding_window": 3}),
    "dflash": ("dflash", {"previous_token_rank": 4}),
    "dflash2, causal": ("dflash2", {"causal_layers": "all"}),
    "dspark, mixed": (
        "dspark",
        {"sliding_window": 4, "full_attention_layers": [1], "causal_layers": "sliding"},
    ),
}


def dense(query, keys, values, block_mask, enable_gqa, return_aux):
    """Attends only inside the listed blocks, like the kernel and unlike torch's eager form."""
    block = block_mask.BLOCK_SIZE[0]
    listed = (
        block_mask.to_dense()[0, 0].bool().repeat_interleave(block, 0).repeat_interleave(block, 1)
    )
    queries, slots = torch.arange(query.shape[2]), torch.arange(keys.shape[2])
    seen = listed & block_mask.mask_mod(0, 0, queries[:, None], slots)
    keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = (query @ keys.mT / query.shape[-1] ** 0.5).float().masked_fill(~seen, -1e30)
    return scores.softmax(-1).to(values.dtype) @ values, SimpleNamespace(lse=scores.logsumexp(-1))


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(flex_attention, "BLOCK", 8)
    monkeypatch.setattr(flex_attention, "_SHORTEST", 8)
    monkeypatch.setattr(flex_attention, "_compiled", lambda: dense)
    monkeypatch.setattr(kernels, "_TRIAL_LENGTHS", (20, 3, 12))
    monkeypatch.setattr(kernels, "_compiled_log_probs", lambda: unroll.log_probs_at)


def example(head, length, start=1):
    torch.manual_seed(length)
    log_probs, ids = torch.randn(length - start, 48).log_softmax(-1).topk(8)
    states = torch.randn(length - 1, len(head.config.taps) * head.hidden_size)
    return Example(torch.randint(48, [length]), start, ids, log_probs, states)


def head_and_batch(name, anchor_share=1):
    kind, options = HEADS[name]
    head = tiny.random_head(MODEL, kind, **options)
    examples = [example(head, 23, 4), example(head, 4, 3), example(head, 19, 12), example(head, 3)]
    return head, collate(examples, TARGET, anchor_share=anchor_share)


@pytest.mark.parametrize("name", HEADS)
def test_static_shapes_and_the_block_mask_change_neither_loss_nor_gradient(name, stand_in):
    for share, recipe in (
        (1, RECIPE),
        (0.5, replace(RECIPE, depth_weights="dpace", checkpointing=True)),
    ):
        head, batch = head_and_batch(name, share)
        torch.testing.assert_close(
            Objective(head, recipe, FLEX)(batch),
            Objective(head, recipe)(batch),
        )
        got, expected = (gradients(head, recipe, batch, each) for each in (FLEX, REFERENCE_KERNELS))
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-3)


def test_torchs_own_kernels_trace_once_for_all_depths_and_lengths_of_a_bucket(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    monkeypatch.setattr(flex_attention, "_compiled", cache(flex_attention._compiled.__wrapped__))
    monkeypatch.setattr(
        kernels,
        "_compiled_log_probs",
        cache(kernels._compiled_log_probs.__wrapped__),
    )
    monkeypatch.setattr(
        torch_flex,
        "_validate_device",
        lambda *_: None,
    )  # without Inductor it runs anywhere
    head, batch = head_and_batch("eagle3, window")
    other = collate([example(head, 30)], TARGET)
    both = unroll.Kernels(FlexDraftAttention, kernels.compiled_log_probs_at)
    for each, recipe in (batch, RECIPE), (other, replace(RECIPE, checkpointing=True)):
        got, expected = (
            gradients(head, recipe, each, chosen) for chosen in (both, REFERENCE_KERNELS)
        )
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-3)
    assert counter.frame_count == 2  # the attention, and the loss


class HostCalls(TorchFunctionMode):
    """Finds the reads that reach no operator on a CPU, such as `tolist`."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.numpy):
            self.found.append(function)
        return function(*args, **kwargs or {})


class Reads(TorchDispatchMode):
    """Finds the operators for which the host would have to read a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
            operator.tags,
        )
        if operator.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        if reads:
            self.found.append(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", HEADS)
def test_a_pass_never_reads_the_device(name, stand_in, monkeypatch):
    monkeypatch.setattr(unroll, "CHUNK_LOGITS", 240)
    head, batch = head_and_batch(name)

    def count(chosen):
        objective = Objective(head, replace(RECIPE, depth=6, follow_top=24), chosen)
        with Reads() as reads, HostCalls(reads.found):
            objective(batch).backward()
        return len(reads.found)

    plain = count(REFERENCE_KERNELS)
    print(f"{name}: the plain pass reads {plain} times")
    assert (count(FLEX), plain > 0) == (0, True)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["eagle3", "mtp", "dspark, mixed"])
def test_kernels_that_agree_are_used(name, precision, stand_in, caplog):
    head, _ = head_and_batch(name)
    chosen = checked_kernels(head, TARGET, replace(RECIPE, precision=precision))
    assert chosen == replace(FLEX, log_probs_at=kernels.compiled_log_probs_at), caplog.text
    assert all(weight.grad is None for weight in head.parameters())


def fails(*_, **__):
    raise RuntimeError("not on this machine")


def ignores_the_lses_gradient(*arguments, **options):
    mixed, aux = dense(*arguments, **options)
    return mixed, SimpleNamespace(lse=aux.lse.detach())


def gives_nan_gradients(query, *arguments, **options):
    query.register_hook(lambda gradient: gradient * torch.nan)
    return dense(query, *arguments, **options)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernel", [fails, ignores_the_lses_gradient, gives_nan_gradients])
def test_an_attention_that_fails_or_is_wrong_is_dropped_by_name(
    kernel,
    precision,
    stand_in,
    monkeypatch,
    caplog,
):
    monkeypatch.setattr(flex_attention, "_compiled", lambda: kernel)
    chosen = checked_kernels(
        head_and_batch("eagle3")[0],
        TARGET,
        replace(RECIPE, precision=precision),
    )
    assert chosen == replace(REFERENCE_KERNELS, log_probs_at=kernels.compiled_log_probs_at)
    assert len(caplog.records) == 1 and "flex_attention is not used" in caplog.text


@pytest.mark.parametrize("name", ["eagle3, two layers", "dspark, mixed"])
def test_lengths_whose_backward_does_not_compile_train_plainly_with_one_message(
    name, stand_in, monkeypatch, caplog
):
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=fails)
    sine = torch.compile(lambda x: x.sin(), backend=backend, dynamic=False)
    monkeypatch.setattr(flex_attention, "_compiled", lambda: lambda query, *_, **__: sine(query))
    monkeypatch.setattr(flex_attention, "_UNCOMPILED", set())
    head, batch = head_and_batch(name)
    for recipe in replace(RECIPE, checkpointing=True), RECIPE:
        got, expected = (gradients(head, recipe, batch, each) for each in (FLEX, REFERENCE_KERNELS))
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-3)
    messages = [record.message for record in caplog.records if record.name == "drafthead"]
    assert len(set(messages)) == len(messages) > 0
    assert all("flex_attention, and so slower (not on this machine)" in one for one in messages)


def test_a_wrong_loss_is_dropped_by_name(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(
        kernels,
        "_compiled_log_probs",
        lambda: lambda logits, ids: logits.gather(1, ids),
    )
    assert checked_kernels(head_and_batch("eagle3")[0], TARGET, RECIPE) == FLEX
    assert "the compiled loss is not used" in caplog.text


def test_validation_runs_on_lm_head_rows_in_bfloat16():
    head, _ = head_and_batch("eagle3")
    expected = true_token_ranks(head, example(head, 40), TARGET)
    head.output_rows = head.output_rows.bfloat16()
    assert (true_token_ranks(head, example(head, 40), TARGET) == expected).float().mean() > 0.95


@pytest.mark.parametrize(
    ("family", "taps"),
    [
        ("llama", (0, 2)),
        ("qwen2", (1, 4)),
        ("qwen3", (3,)),
        ("llama", (5,)),
        ("mistral", (2, 4, 5)),
    ],
)
def test_packed_reading_gives_each_texts_states_and_stops_at_the_last_tap(
    family, taps, monkeypatch
):
    monkeypatch.setattr(torch_backend, "_PACK", 20)
    model = tiny.make_model(family)
    ran = []
    counting = replace(REFERENCE, silu_mul=lambda x: ran.append(x) or REFERENCE.silu_mul(x))
    texts = [[1] * 9, [2, 3] * 5, list(range(30)), [5]]  # the first two share a pass
    all_states = torch_backend.TorchBackend(load_target(model), counting).hidden_states(texts, taps)
    assert len(ran) == 3 * min(max(taps), 4)
    before_norm = []  # which is tap n + 1
    model.model.layers[-1].register_forward_hook(lambda *found: before_norm.append(found[2]))
    for text, states in zip(texts, all_states, strict=True):
        alone = model(torch.tensor([text]), output_hidden_states=True).hidden_states
        expected = torch.cat([[*alone, before_norm[-1]][tap][0] for tap in taps], -1)
        torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_noise_on_cuda_depends_on_the_examples_seed_alone(cuda):
    target = load_target(tiny.make_model().to(cuda))
    head, _ = head_and_batch("eagle")
    first, second = example(head, 40), example(head, 9)
    together = collate([first, second], target, [1, 2], noise=0.1)
    assert torch.equal(together.inputs[-8:], collate([second], target, [2], noise=0.1).inputs)
    assert 0.09 < (together.inputs - together.states).abs().max() < 0.101
