"""Builds or loads the head that a run starts from."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.checkpoint import StoredHead, load_head, native_head
from drafthead.heads.config import TargetRecord
from drafthead.heads.eagle3 import Eagle3
from drafthead.heads.formats import check_engine
from drafthead.heads.formats.engines.support import without_window
from drafthead.heads.kinds import new_head, with_options
from drafthead.heads.names import BUILT_IN_NAMES, NATIVE
from drafthead.heads.options import WindowOptions
from drafthead.targets.target import Target
from drafthead.training.data.dataset import Corpus
from drafthead.training.defaults import complete
from drafthead.training.init.induction import init_induction_heads
from drafthead.training.init.lora import add_adapter
from drafthead.training.init.warm_start import Donor, is_for_another_shape
from drafthead.training.recipe import Recipe, shareable_name
from drafthead.utils.errors import DraftheadError
from drafthead.utils.files import checksum

# These are long, and serve only the head itself.
_NOT_IN_LINEAGE = ("lineage", "acceptance_by_rank", "reference")


class Start(NamedTuple):
    head: Head
    recipe: Recipe  # completed for the head
    lineage: list[dict[str, Any]]  # the heads that it comes from, oldest first
    init_checksum: int | None  # of the weights of `head.init`, if that is local
    donor: Donor | None  # `head.init`, if that is for a model of another shape


def prepare_head(recipe: Recipe, target: Target, bind: bool = True) -> Start:
    """Builds or loads the recipe's head, and completes the recipe for it.

    Only a target that has its weights can be bound.
    """
    wanted = recipe.head
    size = wanted.draft_vocab_size or (8192 if target.device.type == "cpu" else 32000)
    lineage = []
    init_checksum = None
    donor = None
    if wanted.init is None:
        head = new_head(
            wanted.kind or "eagle3",
            target,
            size,
            wanted.taps,
            wanted.options,
            recipe.seed,
            wanted.intermediate_size,
        )
        head = head.bind(target) if bind else head
    else:
        stored = native_head(target, size) if wanted.init == NATIVE else load_head(wanted.init)
        if isinstance(stored.content, Head) and is_for_another_shape(stored.content, target):
            if recipe.lora.rank:
                raise DraftheadError(
                    f"LoRA cannot adapt {wanted.init} to a model of another shape."
                )
            donor = Donor(wanted.init, stored.content)
            body = donor.body_for(target, wanted.taps, recipe.seed)
            stored_for_target = replace(stored, content=body)
        else:
            stored_for_target = stored
        head = _continued(stored_for_target, recipe, target, bind)
        lineage = _lineage(stored)
        # Any but a local head may be updated, and a run must still resume.
        if wanted.init not in BUILT_IN_NAMES and Path(wanted.init).exists():
            weights = (donor.head if donor else head).state_dict().values()
            init_checksum = sum(checksum(tensor) for tensor in weights)
        # From here on it learns from this target, which may be a fine-tune of the one that it had.
        head.config = replace(head.config, target=TargetRecord.of(target))
    for engine in recipe.engine:
        check_engine(without_window(head.config, engine, target), engine, target)
    full = complete(recipe, head, target)
    if full.lora.rank:
        add_adapter(head, full.lora, full.seed)
    return Start(head, full, lineage, init_checksum, donor)


def _continued(stored: StoredHead, recipe: Recipe, target: Target, bind: bool) -> Head:
    if bind:
        head = stored.bind(target, expect_other_weights=True)
    else:
        head = stored.content if isinstance(stored.content, Head) else stored.content.build(target)
    wanted = recipe.head
    # A window changes no weight, so a head may be continued with another.
    window = {key: value for key, value in wanted.options.items() if key in vars(WindowOptions())}
    if any(head.config.options.get(key) != value for key, value in window.items()):
        head = with_options(head, window)
        head = head.bind(target) if bind else head
    asked = {
        "kind": wanted.kind,
        "taps": wanted.taps,
        "draft_vocab_size": wanted.draft_vocab_size,
        "intermediate_size": wanted.intermediate_size,
        **wanted.options,
    }
    has = {**vars(head.config), **vars(head.config.layer), **head.config.options}
    for key, value in asked.items():
        if value not in (None, has.get(key)):
            raise DraftheadError(
                f"head.{key} is {value}, but {wanted.init} has {has.get(key)}. Leave the key out."
            )
    return head


def _lineage(stored: StoredHead) -> list[dict[str, Any]]:
    summary = {key: value for key, value in stored.provenance.items() if key not in _NOT_IN_LINEAGE}
    summary["name"] = shareable_name(stored.name)
    # A head in another project's layout takes its record from the target at hand, so that proves
    # nothing.
    content = stored.content
    target = content.config.target.name if isinstance(content, Head) else content.target_name
    summary["target"] = shareable_name(target)
    # Release 0.1.0 kept the target's whole path.
    if isinstance(recipe := summary.get("recipe"), dict):
        summary["recipe"] = recipe | {"target": shareable_name(recipe.get("target"))}
    earlier = stored.provenance.get("lineage")
    return [*earlier, summary] if isinstance(earlier, list) else [summary]


@torch.no_grad()
def fit_to_data(start: Start, corpus: Corpus) -> None:
    """Chooses the draft vocabulary and fits the first weights, unless the head brings its own."""
    head = start.head
    recipe = start.recipe
    init = recipe.head.init
    if init in (None, NATIVE):
        mass = corpus.token_mass()
        # Among tokens that never came up, the stable sort takes the low ids, which in BPE are the
        # common ones.
        head.vocab.copy_(mass.argsort(descending=True, stable=True)[: len(head.vocab)].sort()[0])
    if init is None or start.donor:
        taps, tokens = (x.to(head.vocab.device) for x in _sample(corpus))
        head.calibrate(taps)
        if start.donor:
            start.donor.fit(head, corpus)
        elif isinstance(head, Eagle3) and recipe.train.wiring:
            init_induction_heads(head, corpus.target, taps, tokens, mass, recipe.seed)


def _sample(corpus: Corpus) -> tuple[Tensor, Tensor]:
    """Returns the taps at some thousands of the answers' tokens, and those tokens."""
    indices = range(0, len(corpus.anchors), math.ceil(len(corpus.anchors) / 64))
    taps = []
    tokens = []
    for index in indices:
        (example,) = corpus.take([index])
        assert example.states is not None
        taps.append(example.states[example.start - 1 :].cpu())
        tokens.append(example.tokens[example.start - 1 : -1])
    stride = math.ceil(sum(map(len, tokens)) / 4096)
    return torch.cat(taps)[::stride], torch.cat(tokens)[::stride]
