import pytest
import torch

import tiny
from drafthead.targets.backends.hf import HFBackend
from drafthead.targets.backends.hf_model import HFModel
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.backends.torch import TorchBackend
from drafthead.targets.loading.pretrained import load_target

BACKENDS = {
    "fastest": choose_backend,
    "torch": TorchBackend,
    "stock": lambda target: HFBackend(HFModel(target)),
}


@torch.inference_mode()
@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, name) for family in ("llama", "mistral") for name in BACKENDS),
        ("bloom", "fastest"),
    ],
)
@pytest.mark.parametrize("taps", [(1, 5), (4, 5)])
def test_the_tap_after_the_last_is_what_the_final_norm_reads(family, backend, taps):
    model, text, before_norm = tiny.make_model(family), [7, 3, 9, 14, 2] * 3, []
    target = load_target(model)
    norm = target.decoder.ln_f if family == "bloom" else target.decoder.norm
    with norm.register_forward_pre_hook(lambda _, inputs: before_norm.extend(inputs)):
        states = [
            *model(torch.tensor([text]), output_hidden_states=True).hidden_states,
            *before_norm,
        ]
    backend = BACKENDS[backend](target)
    expected = torch.cat([states[tap] for tap in taps], -1)
    prefilled = tiny.prefill(backend, text, taps)[0].hidden_states
    _, packed = backend.hidden_states([text[:2], text], taps)
    for got in prefilled, packed[None]:
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)
