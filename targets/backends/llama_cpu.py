"""The common Llama shape as one call of cpu.cpp. It is used only if the probe passes it."""

from collections.abc import Sequence

from torch import Tensor

from drafthead.targets.backends.hf import TargetOutput
from drafthead.targets.cache.dense import AttentionLayout
from drafthead.targets.kernels import cpu
from drafthead.targets.target import Target


def _geometry(target: Target) -> cpu.Geometry:
    config, rotary = target.config, target.decoder.rotary_emb
    sizes = config.num_attention_heads, config.num_key_value_heads
    return cpu.Geometry(*sizes, config.rms_norm_eps, rotary.inv_freq, rotary.attention_scaling)


def fits(target: Target) -> bool:
    """For a target of the Llama shape, in float32 on a CPU."""
    return cpu.takes(_geometry(target), target.decoder.layers[0].self_attn.head_dim)


class CpuLlamaForward:
    label = "lean forward, native kernel"

    def __init__(self, target: Target) -> None:
        output = target.model.get_output_embeddings()
        self.target, self.output = target, cpu.Matrix(output.weight, output.bias)
        layers = [cpu.Layer.from_module(layer, lambda m: cpu.Matrix(m.weight, m.bias)) for layer in target.layers]
        self.stack = cpu.Stack(layers, _geometry(target), target.decoder.norm.weight)

    def __call__(
        self, tokens: Tensor, step: AttentionLayout, taps: Sequence[int], keep: int, prompt_length: int = 0
    ) -> TargetOutput:
        normed, states = self.stack(self.target.embedding(tokens).detach(), step, taps, keep)
        return TargetOutput(self.output(normed), states)
