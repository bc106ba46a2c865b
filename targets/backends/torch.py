"""Runs a target's `DecoderSpec` in torch: on a GPU, or on a CPU without the C++ kernel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from drafthead.targets.backends.base import Taps, TargetOutput, join_taps
from drafthead.targets.backends.torch_mixers import mixer_for
from drafthead.targets.backends.torch_mlp import ACTIVATIONS, Experts, dense_mlp, groups_on_device
from drafthead.targets.backends.torch_passes import CachedPass, PackedPass, Pass
from drafthead.targets.backends.torch_weights import Weights
from drafthead.targets.backends.tree import SpecBackend, packs
from drafthead.targets.kernels.attention import without_cudnn
from drafthead.targets.kernels.select import REFERENCE, Kernels
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.models.spec import LayerInputSpec, LayerInputsSpec, LayerSpec
from drafthead.targets.target import Target
from drafthead.targets.vision.images import ImageChunk
from drafthead.utils.device import send

_PACK = 16384  # tokens of finished texts that share a pass


def _layer_inputs(spec: LayerInputsSpec, weights: Weights) -> Callable[[Tensor, Tensor], Tensor]:
    """Makes what turns tokens and their embeddings into inputs [batch, tokens, layers, width]."""
    table = weights.tensor(spec.embedding)
    projection = weights.linear(spec.projection)
    norm = weights.norm(spec.norm)

    def inputs(tokens: Tensor, x: Tensor) -> Tensor:
        projected = norm((projection(x) * x.shape[-1] ** -0.5).unflatten(-1, (-1, spec.width)))
        return projected.add(table[tokens].view_as(projected), alpha=spec.width**0.5).mul(0.5**0.5)

    return inputs


def _input_gate(spec: LayerInputSpec, weights: Weights) -> Callable[[Tensor, Tensor], Tensor]:
    """Makes what a layer adds to its state for its own input."""
    gate, out, norm = weights.linear(spec.gate), weights.linear(spec.out), weights.norm(spec.norm)
    return lambda x, layer_input: norm(out(ACTIVATIONS[spec.activation](gate(x)) * layer_input))


class _Layer:
    def __init__(self, index: int, spec: LayerSpec, weights: Weights) -> None:
        assert spec.mixer_norm
        self._index = index
        self.mixer_norm = weights.add_norm(spec.mixer_norm)
        self._inputs = weights.linear(*spec.mixer.inputs)
        self._mixer = mixer_for(spec.mixer, weights)
        self._out = weights.linear(spec.mixer.out)
        self._post_mixer_norm = weights.norm(spec.post_mixer_norm)
        self._mlp_norm = weights.add_norm(spec.mlp_norm)
        self._mlp = dense_mlp(spec.mlp, weights) if spec.mlp else None
        self._experts = Experts(spec.experts, weights) if spec.experts else None
        self._post_mlp_norm = weights.norm(spec.post_mlp_norm)
        self._input_gate = _input_gate(spec.layer_input, weights) if spec.layer_input else None
        self._scalar = weights.tensor(spec.scalar) if spec.scalar else None

    def __call__(
        self, x: Tensor, normed: Tensor, work: Pass, layer_inputs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the state, and what is yet to be added to it, which the next norm does."""
        mixed = self._out(self._mixer(self._inputs(normed), work, self._index))
        x, normed = self._mlp_norm(x, self._post_mixer_norm(mixed))
        delta = self._mlp(normed) if self._mlp else None
        if self._experts:
            delta = self._experts(x, delta, work.is_captured)
        assert delta is not None
        delta = self._post_mlp_norm(delta)
        if self._input_gate and layer_inputs is not None:
            x = x + delta
            delta = self._input_gate(x, layer_inputs[:, :, self._index])
        return (x, delta) if self._scalar is None else ((x + delta) * self._scalar, None)


class TorchBackend(SpecBackend):
    """Runs few, joined matrix products, with `kernels` between them."""

    capturable = True

    def __init__(self, target: Target, kernels: Kernels = REFERENCE) -> None:
        super().__init__(target)
        spec = self.spec
        assert spec.lm_head and spec.final_norm
        self.kernels = kernels
        self.label = "torch forward" if kernels == REFERENCE else "torch forward, Triton kernels"
        self.captures_prefills = not spec.routers or groups_on_device(target)
        weights = Weights(target, kernels)
        self._layers = [_Layer(index, layer, weights) for index, layer in enumerate(spec.layers)]
        self._layer_inputs = spec.layer_inputs and _layer_inputs(spec.layer_inputs, weights)
        self._final_norm = weights.add_norm(spec.final_norm)
        self._lm_head = weights.linear(spec.lm_head)

    def _decode(
        self, tokens: Tensor, work: Pass, taps: Taps, images: ImageChunk | None = None
    ) -> dict[int, Tensor]:
        """Runs the layers as far as the last tap, and returns the hidden states by tap."""
        x = self.target.embed(tokens)
        x = images.embedded(x) if images else x
        layer_inputs = self._layer_inputs(tokens, x) if self._layer_inputs else None
        delta = None
        states = {}
        for index, layer in enumerate(self._layers):
            x, normed = layer.mixer_norm(x, delta)
            if index in taps:
                states[index] = x
            if index == max(taps):
                return states
            x, delta = layer(x, normed, work, layer_inputs)
        x, normed = self._final_norm(x, delta)
        return states | {len(self._layers): normed, len(self._layers) + 1: x}

    def forward(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        last = len(self._layers)
        work = CachedPass(self.spec, self.kernels, layout)
        states = self._decode(tokens, work, (*taps, last), layout.images)
        logits = self._capped(self._lm_head(states[last][:, layout.num_new - num_logits :]))
        return TargetOutput(logits, join_taps([states[tap] for tap in taps], tokens))

    def commit(self, batch: HostBatch, paths: list[list[int]]) -> None:
        if self.recurrent:
            assert batch.form_states, "a commit takes the batch that was verified"
            batch.form_states(torch.tensor([path[-1] for path in paths], device=self.target.device))
            batch.form_states = None
        batch.commit(paths)

    def _packed_states(self, texts: list[list[int]], taps: Taps) -> list[Tensor]:
        device = self.target.device
        lengths = [len(text) for text in texts]
        tokens = send(torch.tensor([[token for text in texts for token in text]]), device)
        positions = send(torch.cat([torch.arange(length) for length in lengths])[None], device)
        work = PackedPass(self.spec, self.kernels, lengths, positions)
        with without_cudnn(device):
            states = self._decode(tokens, work, taps)
        return list(join_taps([states[tap] for tap in taps], tokens)[0].split(lengths))

    @torch.inference_mode()
    def hidden_states(self, texts: Sequence[list[int]], taps: Taps) -> list[Tensor]:
        """Packs the texts into passes that need neither a KV cache nor the lm_head."""
        return [one for pack in packs(texts, _PACK) for one in self._packed_states(pack, taps)]
