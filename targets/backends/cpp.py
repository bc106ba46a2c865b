"""The common Llama shape as one call of cpu.cpp. It is used only if the probe passes it."""

from collections.abc import Callable

from torch import Tensor, nn

from drafthead.targets.backends.base import Taps, TargetOutput
from drafthead.targets.kernels.cpu import matrix as cpu
from drafthead.targets.kernels.cpu import stack as cpu_stack
from drafthead.targets.kv_cache.layout import AttentionLayout
from drafthead.targets.loading.matrices import StoredModule
from drafthead.targets.target import Target


def fits(target: Target) -> bool:
    """For a target of the Llama shape, in float32 on a CPU."""
    return cpu_stack.takes(
        cpu_stack.Geometry.from_decoder(target.decoder), target.decoder.layers[0].self_attn.head_dim
    )


def _pack(module: nn.Module) -> cpu.Matrix:
    bias = getattr(module, "bias", None)
    if isinstance(module, StoredModule):
        return cpu.Matrix(module.matrix.read(), bias)
    return cpu.Matrix(module.get_parameter("weight"), bias)


class CpuLlamaForward:
    label = "native kernel"

    def __init__(self, target: Target) -> None:
        self.target = target
        lm_head = target.model.get_output_embeddings()
        # The largest matrices go first, while there is the most room for their temporary copies.
        self.output = _pack(lm_head)
        self._embed: Callable[[Tensor], Tensor] = target.embed
        if target.quantization:  # `target.embed` gives the original's rows, for heads
            tied = lm_head.weight is target.embedding.weight
            self._embed = self.output.rows if tied else _pack(target.embedding).rows
        layers = [cpu_stack.Layer.from_module(layer, _pack) for layer in target.layers]
        self.stack = cpu_stack.Stack(
            layers, cpu_stack.Geometry.from_decoder(target.decoder), target.decoder.norm.weight
        )

    def __call__(
        self,
        tokens: Tensor,
        layout: AttentionLayout,
        taps: Taps,
        num_logits: int,
        prompt_length: int = 0,
    ) -> TargetOutput:
        normed, states = self.stack(self._embed(tokens), layout, taps, num_logits)
        return TargetOutput(self.output(normed), states)
