"""The public face of inference."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import torch

from drafthead._errors import DraftheadError, suggestion
from drafthead.heads.checkpoint import NATIVE, StoredHead, load_head, native_head
from drafthead.inference.drafting.drafter import Drafter, ModelDrafter
from drafthead.inference.drafting.heads import head_drafter
from drafthead.inference.drafting.topk import MAX_NODES
from drafthead.inference.graphs import cuda_capture
from drafthead.inference.loop import Loop, Progress
from drafthead.inference.results import Chunk, Completion
from drafthead.inference.rows import make_requests
from drafthead.inference.sampling.acceptance import RULES, typical
from drafthead.inference.settings import check_number, resolve
from drafthead.targets.backends.probe import choose_backend
from drafthead.targets.backends.tree import TreeBackend
from drafthead.targets.loading import load_target
from drafthead.targets.target import Prompt, Target


class Engine:
    """Generates what the target would, in fewer passes. Build one with `from_pretrained`."""

    def __init__(self, loop: Loop, drafter_name: str | None, provenance: Mapping[str, Any] | None = None) -> None:
        self._loop, self._target = loop, loop.target
        self._drafter_name, self._provenance = drafter_name, provenance or {}

    @classmethod
    def from_pretrained(
        cls,
        head: str | PathLike[str] | None,
        target: Any = None,
        dtype: str | torch.dtype | None = None,
        device: str | torch.device | None = None,
        tree_nodes: int | None = None,
        lookup: bool = True,
        *,
        fixed_tree: bool = False,
        draft_model: Any = None,
        acceptance: str = "match",
        tokenizer: Any = None,
        trust_remote_code: bool = False,
    ) -> "Engine":
        """Loads a head (a folder, a hub id or "smollm2-135m") and its target, or the target given.

        `target` and `draft_model` are hub ids, folders or loaded models. With neither a head nor a draft model, this is
        plain decoding through the same code. `tree_nodes` counts the root; None lets the engine choose. `lookup`
        adds continuations found in the text so far to a head's tree. `acceptance` is "match" (same tokens as plain
        decoding), "ratio" (same distribution) or "typical" (lossy). `fixed_tree` drafts one shape, the best by the
        acceptance measured in training, in place of a tree grown at each step.
        """
        if head in (None, NATIVE) and target is None:
            raise DraftheadError(f"{NATIVE} needs a target." if head else "give a head, a target or both.")
        if head is not None and draft_model is not None:
            raise DraftheadError("give a head or a draft model, not both.")
        if acceptance not in RULES:
            raise DraftheadError(f"unknown acceptance rule {acceptance!r}. {suggestion(acceptance, RULES)}")
        if tree_nodes is not None:
            check_number("tree_nodes", tree_nodes, 1, MAX_NODES, whole=True)
        stored = None if head in (None, NATIVE) else load_head(str(head))
        source = stored.target_name if stored and target is None else target
        model = load_target(source, dtype, device, tokenizer, trust_remote_code)
        if head == NATIVE:
            stored = native_head(model, model.vocab_size)
        drafter: Drafter | None = None
        name = None
        if stored:
            drafter, name = head_drafter(stored.bind(model).freeze(model.dtype), model), f"the head {stored.name}"
        elif draft_model is not None:
            small = load_target(draft_model, model.dtype, model.device, trust_remote_code=trust_remote_code)
            drafter, name = _model_drafter(small, model), f"the model {small.name}"
        ranks = _rank_scores(stored).to(model.device) if fixed_tree else None
        capture = cuda_capture(model.device) if model.device.type == "cuda" else None
        lookup = bool(lookup and stored and not fixed_tree)
        loop = Loop(choose_backend(model), drafter, tree_nodes, RULES[acceptance], (), ranks, lookup, capture)
        engine = cls(loop, name, stored.provenance if stored else None)
        logging.getLogger("drafthead").info(engine.summary)
        return engine

    @property
    def summary(self) -> str:
        """One line on what runs where, and whether drafts are verified as trees or as chains."""
        target, dtype = self._target, str(self._target.dtype).removeprefix("torch.")
        drafter = f"drafts from {self._drafter_name}" if self._drafter_name else "no drafts"
        drafter += " and text lookup" * self._loop.lookup
        graphs = self._loop.graphs
        rest = "; CUDA graphs" * bool(graphs and graphs.works) + "; LOSSY typical acceptance" * self._lossy
        return f"{target.name} in {dtype} on {target.device}: {drafter}; verifies {self._loop.backend.summary}{rest}"

    @property
    def generation_config(self) -> Any:
        """The target's own, which gives each setting left at None its value."""
        return self._target.model.generation_config

    @property
    def _lossy(self) -> bool:
        return self._loop.rule is typical

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 128,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """One completion for each prompt, in order. `stream` explains the arguments."""
        chunks = self.stream(prompts, max_new_tokens, temperature, top_k, top_p, seed, **options)
        finished = {chunk.index: chunk.completion for chunk in chunks if chunk.completion}
        return [finished[index] for index in range(len(finished))]

    def stream(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 128,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] | None = None,
        *,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        stop: str | Sequence[str] | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        batch_size: int | None = None,
    ) -> Iterator[Chunk]:
        """Yields each token as it is settled. All input is checked before this returns.

        A prompt is a string, a list of messages or a list of token ids; a lone prompt counts as a list of one.
        Temperature 0 is greedy. Row i draws from `seed + i`, or from `seed[i]`. At most `batch_size` rows run at once.
        """
        settings = resolve(
            self.generation_config,
            self._target.vocab_size,
            logit_bias,
            stop,
            eos_token_id,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )
        if settings.stop and self._target.tokenizer is None:
            raise DraftheadError(f"stop strings need a tokenizer, and {self._target.name} has none. Give tokenizer=.")
        if batch_size is None:
            batch_size = 16 if self._target.device.type == "cpu" else 32
        check_number("batch_size", batch_size, 1, whole=True)
        requests = make_requests(self._target, prompts, max_new_tokens, seed)
        return (chunk for step in self._loop.run(requests, settings, batch_size) for chunk in self._chunks(step))

    def _chunks(self, step: Progress) -> Iterator[Chunk]:
        row = step.row
        for place, (token, text) in enumerate(zip(step.tokens, step.texts, strict=True)):
            completion = None
            if row.finish_reason and place + 1 == len(step.tokens):
                output = row.tokens[len(row.request.prompt) :]
                completion = Completion(row.transcript.text, output, row.finish_reason, row.steps, lossy=self._lossy)
            drafted = place < step.drafted
            yield Chunk(index=row.request.index, token_id=token, text=text, drafted=drafted, completion=completion)


def _rank_scores(stored: StoredHead | None) -> torch.Tensor:
    if not stored or not stored.provenance.get("acceptance_by_rank"):
        raise DraftheadError("a fixed tree needs a head from `drafthead train`, which measures its acceptance.")
    return torch.tensor(stored.provenance["acceptance_by_rank"]).clamp(1e-6, 1).log()


def _model_drafter(small: Target, target: Target) -> ModelDrafter:
    if small.tokenizer is not None and target.tokenizer is not None:
        ours, theirs = small.tokenizer.get_vocab(), target.tokenizer.get_vocab()
        # A few special tokens often differ within a family, which costs only their drafts.
        if sum(theirs.get(token) == index for token, index in ours.items()) < 0.99 * len(ours):
            raise DraftheadError(f"{small.name} cannot draft for {target.name}: their tokenizers differ.")
    backend = choose_backend(small)
    if not isinstance(backend, TreeBackend):
        raise DraftheadError(f"{small.name} cannot draft: it allows only {backend.summary}. Train a head instead.")
    return ModelDrafter(backend, target.vocab_size)
