"""A head's greedy chains along a known text, from the engine's own drafter and plain forwards of
the target.
"""

from dataclasses import replace

import torch

from drafthead.heads.kinds import build_head, new_head
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.kv_cache.layout import causal


class Chains:
    @torch.no_grad()
    def __init__(self, head, target, text):
        self.head, self.text, self.drafter, self.read = head, text, head_drafter(head, target), 0
        self.cached = KVSequence.alone(len(text) + 32)
        outputs = []
        with target.layers[-1].register_forward_hook(
            lambda _, inputs, output: outputs.append(output)
        ):
            states = [
                *target.decoder(torch.tensor([text]), output_hidden_states=True).hidden_states,
                *outputs,
            ]
        self.states = torch.cat([states[tap] for tap in head.config.taps], -1)

    @torch.no_grad()
    def at(self, root, depth):
        """The ids drafted behind `text[root]`, and their logits. Roots must ascend."""
        self.drafter.prefill(self.cached, self.text[: root + 1], self.states[:, self.read : root])
        self.read = root
        drafted = self.drafter.begin(HostBatch([self.cached]), torch.tensor([self.text[root]]))
        logits = [drafted.logits[0, 0]]
        for level in range(1, depth):
            token = self.head.vocab[logits[-1].argmax()].view(1, 1)
            drafted = self.drafter.extend(
                drafted, token, token * 0, causal(1, level, token.device)[:, -1:]
            )
            logits.append(drafted.logits[0, 0])
        return self.head.vocab[torch.stack(logits).argmax(-1)].tolist(), torch.stack(logits)


def noisy_head(
    target, kind, vocab=24, taps=None, rope=None, own_outputs=0, own_embedding=0, seed=0, **options
):
    """A bound head in which nothing is constant, so that no tensor can go missing or change places
    unnoticed.
    """
    config = new_head(kind, target, vocab, taps, options).config
    layer = replace(config.layer, rope_parameters=rope or config.layer.rope_parameters)
    config = replace(config, layer=layer, own_outputs=own_outputs, own_embedding=own_embedding)
    head, generator = build_head(config, seed), torch.Generator().manual_seed(seed)
    head.vocab.copy_(
        torch.randperm(target.vocab_size, generator=generator)[: len(head.vocab)].sort().values
    )
    for name, x in head.state_dict().items():
        if x.is_floating_point():
            noise = torch.randn(x.shape, generator=generator)
            x.copy_(
                noise * 1.5 / x.shape[-1] ** 0.5
                if x.ndim > 1
                else x * ("bias" not in name) + 0.3 * noise
            )
    return head.bind(target)
