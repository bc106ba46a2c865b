import pytest
import torch

import tiny
from drafthead.targets.backends.hf import HFForward, HFModel
from drafthead.targets.backends.llama import LlamaForward, PackedOperators
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.loading.pretrained import load_target

BACKENDS = {
    "fastest": choose_backend,
    "torch": lambda target: TreeBackend(target, LlamaForward(target, PackedOperators(target))),
    "stock": lambda target: TreeBackend(target, HFForward(HFModel(target))),
}


@torch.inference_mode()
@pytest.mark.parametrize(
    ("family", "backend"), [*(("llama", name) for name in BACKENDS), ("bloom", "fastest")]
)
@pytest.mark.parametrize("taps", [(1, 5), (4, 5)])
def test_the_tap_after_the_last_is_what_the_final_norm_reads(family, backend, taps):
    model, text, before_norm = tiny.make_model(family), [7, 3, 9, 14, 2], []
    target = load_target(model)
    norm = target.decoder.ln_f if family == "bloom" else target.decoder.norm
    with norm.register_forward_pre_hook(lambda _, inputs: before_norm.extend(inputs)):
        states = [
            *model(torch.tensor([text]), output_hidden_states=True).hidden_states,
            *before_norm,
        ]
    got = BACKENDS[backend](target).prefill(0, text, 0, taps).hidden_states
    torch.testing.assert_close(
        got, torch.cat([states[tap] for tap in taps], -1), atol=1e-3, rtol=1e-3
    )
