"""From the names of a head and a target to an `EngineCore`."""

import logging
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.checkpoint import StoredHead, load_head, native_head
from drafthead.heads.names import NATIVE
from drafthead.heads.source import CONFIG
from drafthead.inference.arguments import check_number
from drafthead.inference.batch import MAX_NODES, EngineConfig
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.core.kv_cache_manager import cpu_slots
from drafthead.inference.cuda.capture import cuda_capture
from drafthead.inference.cuda.setup import prepare
from drafthead.inference.spec_decode.drafter import Drafter, ModelDrafter
from drafthead.inference.spec_decode.head_drafter import head_drafter
from drafthead.inference.spec_decode.rejection import RULES
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.loading.open import open_target
from drafthead.targets.target import Target
from drafthead.utils.errors import DraftheadError, suggestion

ModelSource = str | PathLike[str] | nn.Module
LOOKUP = "lookup"  # in place of a head: prompt lookup alone


def load_core(
    head: str | PathLike[str] | None,
    target: ModelSource | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    tree_nodes: int | None = None,
    lookup: bool = True,
    *,
    fixed_tree: bool = False,
    draft_model: ModelSource | None = None,
    acceptance: str = "match",
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> EngineCore:
    """`Engine.from_pretrained` explains the arguments."""
    if not isinstance(head, str | PathLike | None):
        raise DraftheadError(
            f"head is a name or a folder, not {type(head).__name__}. A model goes in target=."
        )
    if isinstance(tokenizer, str | PathLike):
        raise DraftheadError(
            "tokenizer must be a loaded one, as from AutoTokenizer.from_pretrained."
        )
    # A head that was saved in a folder of that name is still that head.
    lookup_alone = head == LOOKUP and not Path(LOOKUP, CONFIG).exists()
    if head is None and target is None:
        raise DraftheadError("give a head, a target or both.")
    if (lookup_alone or head == NATIVE) and target is None:
        raise DraftheadError(f"{head} needs a target.")
    if lookup_alone and not lookup:
        raise DraftheadError(
            f"{LOOKUP} as the head has nothing to draft with if lookup is turned off."
        )
    if head is not None and draft_model is not None:
        raise DraftheadError("give a head or a draft model, not both.")
    if acceptance not in RULES:
        raise DraftheadError(
            f"unknown acceptance rule {acceptance!r}. {suggestion(acceptance, RULES)}"
        )
    if tree_nodes is not None:
        check_number("tree_nodes", tree_nodes, 1, MAX_NODES, whole=True)

    stored = None if lookup_alone or head is None or head == NATIVE else load_head(head)
    source = stored.target_name if stored and target is None else target
    assert source is not None
    model = open_target(source, dtype, device, tokenizer, trust_remote_code, quantize)
    if head == NATIVE:
        stored = native_head(model, model.vocab_size)
    drafter: Drafter | None = None
    if stored:
        drafter = stored_drafter(stored, model)
    elif draft_model is not None:
        small = open_target(
            draft_model, model.dtype, model.device, trust_remote_code=trust_remote_code
        )
        drafter = _model_drafter(small, model)
    config = EngineConfig(
        tree_nodes=tree_nodes,
        lookup=lookup_alone or bool(lookup and stored and not fixed_tree),
        acceptance=acceptance,
        max_batch_size=16 if model.device.type == "cpu" else 32,
        prefill_chunk=PREFILL_CHUNK,
        copy_prefixes=True,
        rank_scores=_rank_scores(stored).to(model.device) if fixed_tree else None,
        capture=cuda_capture(model.device) if model.device.type == "cuda" else None,
    )
    backend = choose_backend(model)
    if model.device.type == "cuda":
        config = prepare(backend, drafter, config)
    else:
        config = replace(config, dense_slots=cpu_slots(backend))
    core = EngineCore(backend, drafter, config)
    logging.getLogger("drafthead").info(core.summary)
    return core


def stored_drafter(stored: StoredHead, target: Target) -> Drafter:
    drafter = head_drafter(stored.bind(target).freeze(target.dtype), target, quantized=True)
    drafter.name = f"the head {stored.name}"
    drafter.provenance = stored.provenance
    return drafter


def _rank_scores(stored: StoredHead | None) -> Tensor:
    if not stored or not stored.provenance.get("acceptance_by_rank"):
        raise DraftheadError(
            "a fixed tree needs a head from `drafthead train`, which measures its acceptance."
        )
    return torch.tensor(stored.provenance["acceptance_by_rank"]).clamp(1e-6, 1).log()


def _model_drafter(small: Target, target: Target) -> ModelDrafter:
    if small.tokenizer is not None and target.tokenizer is not None:
        ours = small.tokenizer.get_vocab()
        theirs = target.tokenizer.get_vocab()
        # A few special tokens often differ within a family, which costs only their drafts.
        if sum(theirs.get(token) == index for token, index in ours.items()) < 0.99 * len(ours):
            raise DraftheadError(
                f"{small.name} cannot draft for {target.name}: their tokenizers differ."
            )
    backend = choose_backend(small)
    if not isinstance(backend, TreeBackend):
        raise DraftheadError(
            f"{small.name} cannot draft: it allows only {backend.summary}. Train a head instead."
        )
    return ModelDrafter(backend, target.vocab_size)
