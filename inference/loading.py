"""Loads an `EngineCore` from the names of a head and a target."""

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.heads.checkpoint import StoredHead, is_head, load_head, native_head, shipped_head_for
from drafthead.heads.names import AUTO, LOOKUP, NATIVE, NONE
from drafthead.inference.arguments import check_number
from drafthead.inference.config import MAX_NODES, EngineConfig
from drafthead.inference.core.capacity import MIN_KV_TOKENS
from drafthead.inference.core.engine_core import EngineCore
from drafthead.inference.cuda.setup import cuda_core
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.spec_decode.model_drafter import model_drafter
from drafthead.inference.spec_decode.rejection import RULES
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.backends.base import PREFILL_CHUNK
from drafthead.targets.backends.load import load_backend
from drafthead.targets.chat.template import Template
from drafthead.targets.loading.mtp_weights import has_mtp
from drafthead.targets.target import Target
from drafthead.targets.vision.vision import vision_of
from drafthead.utils.errors import DraftheadError, first_line, suggestion
from drafthead.utils.limits import limit_threads

ModelSource = str | PathLike[str] | nn.Module


@dataclass(frozen=True)
class EngineArgs:
    """The arguments of `Engine.from_pretrained`, and the flags of every command that decodes."""

    # "auto" chooses for the target, "lookup" is prompt lookup alone, and None no drafts at all.
    head: str | PathLike[str] | None
    target: ModelSource | None = None  # by default, the head's own
    _: KW_ONLY
    draft_model: ModelSource | None = None  # a smaller model, in place of a head
    tokenizer: Any = None  # a loaded one or its name, in place of the target's own
    dtype: str | torch.dtype | None = None
    device: str | torch.device | None = None
    quantize: str | None = None  # "int8" or "int4", on a CPU; it changes the target's output
    trust_remote_code: bool = False
    tree_nodes: int | None = None  # with the root; None lets the engine choose
    lookup: bool = True  # whether prompt lookup adds to a head's tree
    # Lookup draws on earlier answers without a `cache_salt` too, so timing may tell of them.
    share_answers: bool = False
    fixed_tree: bool = False  # one shape, the best by the acceptance measured in training
    acceptance: str = "match"  # the same tokens; "ratio", the same distribution; "typical", lossy
    max_batch_size: int | None = None  # requests that run at once
    kv_cache_tokens: int | None = None  # by default, sized from the memory
    processor_kwargs: Mapping[str, Any] | None = None  # for images, such as `do_image_splitting`

    def __post_init__(self) -> None:
        head = self.head
        if not isinstance(head, str | PathLike | None):
            raise DraftheadError(
                f"head is a name or a folder, not {type(head).__name__}. A model goes in target=."
            )
        if isinstance(self.target, str | PathLike) and is_head(self.target):
            raise DraftheadError(
                f"{self.target} is a head, not a model. Give it with --head (in Python, head=)."
            )
        if head not in (None, NONE) and self.draft_model is not None:
            raise DraftheadError("give a head or a draft model, not both.")
        if self.draft_model is not None and self.target is None:
            raise DraftheadError(
                "a draft model needs its target. Give --target (in Python, target=)."
            )
        if head in (None, NONE) and self.target is None:
            raise DraftheadError("give a head, a target or both.")
        if head in (AUTO, LOOKUP, NATIVE) and self.target is None:
            raise DraftheadError(
                f"{head} needs a target. For a folder of that name, give ./{head}."
            )
        if head == LOOKUP and not self.lookup:
            raise DraftheadError(
                f"{LOOKUP} as the head has nothing to draft with if lookup is turned off."
            )
        if self.acceptance not in RULES:
            raise DraftheadError(
                f"unknown acceptance rule {self.acceptance!r}. {suggestion(self.acceptance, RULES)}"
            )
        if self.tree_nodes is not None:
            check_number("tree_nodes", self.tree_nodes, 1, MAX_NODES, whole=True)
        if self.max_batch_size is not None:
            check_number("max_batch_size", self.max_batch_size, 1, whole=True)
        if self.kv_cache_tokens is not None:
            check_number("kv_cache_tokens", self.kv_cache_tokens, MIN_KV_TOKENS, whole=True)


def load_core(head: Any, target: Any = None, **options: Any) -> EngineCore:
    """Loads the target and what drafts for it. The arguments are those of `EngineArgs`."""
    if head == AUTO and options.get("draft_model") is not None:
        head = None
    args = EngineArgs(head, target, **options)
    limit_threads()
    stored = None if head in (None, NONE, AUTO, LOOKUP, NATIVE) else load_head(head)
    source = stored.target_name if stored and target is None else target
    backend = load_backend(
        source, args.dtype, args.device, args.tokenizer, args.trust_remote_code, args.quantize
    )
    model = backend.target
    if given := Template(model, None, args.processor_kwargs).processor_kwargs:
        vision_of(model).check_options(given)
    if head == NATIVE:
        stored = native_head(model, model.vocab_size)
    elif head == AUTO:
        stored = _head_for(model)
    rank_scores = _rank_scores(stored).to(model.device) if args.fixed_tree else None
    drafter: Drafter | None = None
    if stored:
        drafter = stored_drafter(stored, model)
        drafter.rank_scores = rank_scores
    elif args.draft_model is not None:
        small = load_backend(
            args.draft_model, model.dtype, model.device, trust_remote_code=args.trust_remote_code
        )
        drafter = model_drafter(small, model)
    config = EngineConfig(
        tree_nodes=args.tree_nodes,
        lookup=args.lookup and bool(stored or head in (AUTO, LOOKUP)) and not args.fixed_tree,
        share_answers=args.share_answers,
        fixed_tree=args.fixed_tree,
        acceptance=args.acceptance,
        max_batch_size=args.max_batch_size or (16 if model.device.type == "cpu" else 32),
        prefill_chunk=PREFILL_CHUNK,
        kv_cache_tokens=args.kv_cache_tokens,
        processor_kwargs=args.processor_kwargs,
    )
    if config.share_answers and not config.draws_on_answers:
        raise DraftheadError(
            "sharing answers needs prompt lookup, and an acceptance rule other than typical."
        )
    core = (cuda_core if model.device.type == "cuda" else EngineCore)(backend, drafter, config)
    logging.getLogger("drafthead").info(core.summary)
    return core


def _head_for(target: Target) -> StoredHead | None:
    """Finds a shipped head that matches the target, or else the target's own MTP module."""
    if name := shipped_head_for(target):
        return load_head(name)
    if has_mtp(target):
        try:
            return native_head(target, target.vocab_size)
        except DraftheadError as error:
            target.fallbacks.drop("its MTP module", first_line(error))
    return None


def stored_drafter(stored: StoredHead, target: Target) -> Drafter:
    drafter = head_drafter(stored.frozen(target), target, quantized=True)
    drafter.name = f"the head {stored.name}"
    drafter.head_name = stored.name
    drafter.provenance = stored.provenance
    return drafter


def _rank_scores(stored: StoredHead | None) -> Tensor:
    if not stored or not stored.provenance.get("acceptance_by_rank"):
        raise DraftheadError(
            "a fixed tree needs a head from `drafthead train`, which measures its acceptance."
        )
    return torch.tensor(stored.provenance["acceptance_by_rank"]).clamp(1e-6, 1).log()
