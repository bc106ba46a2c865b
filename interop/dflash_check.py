"""The classes of DFlash's authors load our exports, and draft what we do."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from drafts import Chains, noisy_head
from rounds import exported

import tiny
from drafthead.heads.base import Head
from drafthead.targets.loading.pretrained import load_target
from drafthead.targets.target import Target

SELECTOR = {"kind": "dflash2", "selector_rank": 8, "selector_top_k": 5, "conv_group_size": 8}
CASES: dict[str, dict[str, Any]] = {
    "dflash": {"kind": "dflash"},
    "dflash, window": {"kind": "dflash", "sliding_window": 6},
    "dflash, causal": {"kind": "dflash", "causal_layers": "all"},
    "dflash, one sliding layer": {
        "kind": "dflash",
        "sliding_window": 6,
        "full_attention_layers": [1],
        "causal_layers": "sliding",
    },
    "dflash2": SELECTOR,
    "dflash2, window and scales": SELECTOR
    | {
        "sliding_window": 6,
        "conv_kernel_size": 3,
        "embedding_scale": 2.0,
        "logit_scale": 0.5,
        "logit_softcap": 2.0,
    },
}
TEXT = list(range(5, 47, 2))
ROOTS = range(2, len(TEXT))


@torch.no_grad()
def agreeing(head: Head, target: Target, folder: Path) -> int:
    """Counts the roots at which both the drafted ids and their distributions are ours."""
    selects = head.config.kind == "dflash2"
    model = (DFlash2DraftModel if selects else DFlashDraftModel).from_pretrained(folder)
    states = target.model(torch.tensor([TEXT]), output_hidden_states=True).hidden_states
    taps = torch.cat([states[index + 1] for index in model.target_layer_ids], -1)
    scale = model.config.dflash_config.get("input_embedding_scale", 1)
    chains = Chains(head, target, TEXT)
    count = 0
    for root in ROOTS:
        block = torch.tensor([[TEXT[root]] + [model.mask_token_id] * (model.block_size - 1)])
        positions = torch.arange(root + model.block_size)[None]
        hidden = model(
            positions, noise_embedding=scale * target.embed(block), target_hidden=taps[:, :root]
        )[:, 1:]
        drafted, ours = chains.at(root, model.block_size - 1)
        if selects:
            ids = model.propose(hidden, block[:, 0], target.model.lm_head, 0)[0]
            # Only a sampled draft comes with its distribution, and only the first is sure to be on
            # our path.
            _, candidates, theirs = model.propose(hidden, block[:, 0], target.model.lm_head, 1)
            same = torch.allclose(ours[0, candidates[0, 0]].softmax(0), theirs[0, 0], atol=1e-4)
        else:
            theirs = model.compute_logits(hidden, target.model.lm_head)
            ids = theirs.argmax(-1)
            same = torch.allclose(ours, theirs[0], atol=1e-4)
        count += same and ids[0].tolist() == drafted
    return count


def main(work: Path) -> bool:
    target = load_target(tiny.make_model(num_hidden_layers=8))
    results = []
    for number, (name, settings) in enumerate(CASES.items()):
        head = noisy_head(target, vocab=48, **settings)
        count = agreeing(head, target, exported(head, target, "vllm", work / str(number)))
        results.append(count == len(ROOTS))
        print(
            f"{'ok  ' if results[-1] else 'FAIL'} DFlash's authors, {name}: {count} of {len(ROOTS)} blocks are ours"
        )
    return all(results)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
