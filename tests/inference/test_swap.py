"""A core whose head is swapped drafts as one that was loaded with the new head."""

from dataclasses import replace

import pytest
import torch

import as_gpu
import tiny
from drafthead.inference.config import EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.request import Request, SamplingParams
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.loading.pretrained import load_target


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize("path", ["cpu", "graphs"])
def test_a_swapped_head_drafts_as_a_loaded_one(path, has_head, monkeypatch):
    model = tiny.make_model(vocab_size=8, max_position_embeddings=128)
    target = load_target(model)
    if path == "cpu":
        backend = choose_backend(target)
    else:
        as_gpu.no_cpu_shortcuts(monkeypatch)
        backend = TorchBackend(target)

    def drafter(is_new):
        head = tiny.random_head(model, vocab=6)
        if is_new:
            torch.manual_seed(2)
            for weight in head.parameters():
                weight.data += torch.randn_like(weight) * weight.std()
            head.vocab.copy_(torch.tensor([0, 1, 3, 5, 6, 7]))
        return head_drafter(head.bind(target).freeze(torch.float32), target)

    def core_with(drafter):
        capture = None if path == "cpu" else as_gpu.Recording
        config = EngineConfig(5, True, max_batch_size=1, capture=capture, kv_cache_tokens=256)
        return EngineCore(backend, drafter, config)

    new = drafter(is_new=True)
    request = Request(0, (1, 2, 3, 4, 5, 6, 7, 0) * 5, SamplingParams(40, temperature=1), new.taps)
    core = core_with(drafter(is_new=False) if has_head else None)
    before = [output.tokens for output in core.run([request])]
    graphs = core.runner.graphs
    core.swap_drafter(new)
    after = list(core.run([request]))

    expected = [output.tokens for output in core_with(drafter(is_new=True)).run([request])]
    assert [output.tokens for output in after] == expected != before
    assert after[-1].completion.token_ids == [token for tokens in before for token in tokens]
    assert core.runner.captured == (path != "cpu")
    if has_head:
        assert after[-1].completion.cached_tokens == 32 and core.runner.graphs is graphs

    busy = core_with(drafter(is_new=False) if has_head else None)
    group = busy.add([request, replace(request, id=1)])
    for _ in range(3):
        busy.step()
    busy.swap_drafter(drafter(is_new=True))
    while busy.step():
        pass
    done = [output.completion.token_ids for output in group.outputs if output.completion]
    assert done == [after[-1].completion.token_ids] * 2
