"""The head that a run starts from."""

import math

import torch

from drafthead._errors import DraftheadError
from drafthead.heads.base import Head
from drafthead.heads.checkpoint import NATIVE, load_head, native_head
from drafthead.heads.formats import check_engine
from drafthead.heads.kinds import new_head
from drafthead.targets.target import Target
from drafthead.training.data.corpus import Corpus
from drafthead.training.lora import add_adapter
from drafthead.training.recipe import Recipe, complete


def _starting_head(recipe: Recipe, target: Target, bind: bool) -> Head:
    wanted = recipe.head
    size = wanted.draft_vocab_size or (8192 if target.device.type == "cpu" else 32000)
    if wanted.init is None:
        head = new_head(wanted.kind or "eagle3", target, size, wanted.taps, wanted.options, recipe.seed)
        return head.bind(target) if bind else head
    stored = native_head(target, size) if wanted.init == NATIVE else load_head(wanted.init)
    if bind:
        head = stored.bind(target)
    else:
        head = stored.content if isinstance(stored.content, Head) else stored.content.build(target)
    asked = {"kind": wanted.kind, "taps": wanted.taps, "draft_vocab_size": wanted.draft_vocab_size, **wanted.options}
    for key, value in asked.items():
        if value not in (None, has := {**vars(head.config), **head.config.options}.get(key)):
            raise DraftheadError(f"head.{key} is {value}, but {wanted.init} has {has}. Leave the key out.")
    return head


def prepare_head(recipe: Recipe, target: Target, bind: bool = True) -> tuple[Head, Recipe]:
    """With the recipe completed for it. Only a target that has its weights can be bound."""
    head = _starting_head(recipe, target, bind)
    if recipe.engine:
        check_engine(head.config, recipe.engine, target)
    full = complete(recipe, head, target)
    if full.lora.rank:
        add_adapter(head, full.lora, full.seed)
    return head, full


@torch.no_grad()
def fit_to_data(head: Head, corpus: Corpus, init: str | None) -> None:
    """Chooses the draft vocabulary and scales the first weights, unless the head brings its own."""
    if init in (None, NATIVE):
        # Among tokens that never came up, the stable sort takes the low ids, which in BPE are the common ones.
        head.vocab.copy_(corpus.token_mass().argsort(descending=True, stable=True)[: len(head.vocab)].sort().values)
    if init is None:
        indices = range(0, len(corpus.anchors), math.ceil(len(corpus.anchors) / 64))
        sample = (example for index in indices for example in corpus.take([index]))
        states = torch.cat([e.states[e.start - 1 :].cpu() for e in sample if e.states is not None])
        head.calibrate(states[:: math.ceil(len(states) / 4096)].to(head.vocab.device))
