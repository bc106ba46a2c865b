"""Counts the weights and the state of a `DecoderSpec`, for estimates of time and memory."""

from typing import NamedTuple

from drafthead.targets.models.spec import DecoderSpec


class Sizes(NamedTuple):
    """Counts of numbers. Those of weights leave out vectors, routers and embeddings."""

    dense: int  # weights that every token multiplies, with the lm_head
    experts: int  # weights of all routed experts
    routed: int  # of those, the ones that one token multiplies
    state: int  # what the recurrent layers keep of a text

    @classmethod
    def of(cls, spec: DecoderSpec, vocab_size: int) -> "Sizes":
        dense = vocab_size
        experts = routed = state = 0
        for layer in spec.layers:
            dense += layer.mixer.input_width + layer.mixer.output_width
            if layer.mlp:
                dense += 3 * layer.mlp.width
            if layer.experts:
                experts += 3 * layer.experts.mlp.width * layer.experts.num_experts
                routed += 3 * layer.experts.mlp.width * layer.experts.top_k
            if recurrent := layer.delta_net or layer.short_conv:
                state += (recurrent.conv.size - 1) * recurrent.conv.channels
            if layer.delta_net:
                state += layer.delta_net.key_dim * layer.delta_net.output_width
        hidden = spec.hidden_size
        return cls(dense * hidden, experts * hidden, routed * hidden, state)

    @property
    def active(self) -> int:
        """The weights that a pass over one token reads."""
        return self.dense + self.routed
