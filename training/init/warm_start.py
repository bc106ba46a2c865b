"""Carries an EAGLE-3 head over to another target with the same tokenizer, or an extended one.

The body keeps its weights and its width. Least squares then map the new target's embedding, output
rows and taps onto those that the body has learned on, so it drafts well before its first step.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drafthead.heads.base import Head
from drafthead.heads.config import TargetRecord
from drafthead.heads.eagle3 import Eagle3
from drafthead.heads.kinds import build_head
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.chat.control_tokens import extends
from drafthead.targets.loading.auto import open_meta_target, open_target
from drafthead.targets.target import Target
from drafthead.training.data.dataset import Corpus
from drafthead.utils.device import default_dtype
from drafthead.utils.errors import DraftheadError

_ROWS_AT_ONCE = 4096
_TOKENS_PER_INPUT = 4  # that the projection of the taps is fitted on
# Ridge penalties, as shares of the inputs' mean square.
_TABLE_RIDGE = 1e-3
_TAP_RIDGE = 0.1
_RARE_WEIGHT = 0.1  # of a token outside the draft vocabulary


def is_for_another_shape(head: Head, target: Target) -> bool:
    trained = head.config.target
    shape = target.hidden_size, target.num_layers, target.vocab_size
    return (trained.hidden_size, trained.num_layers, trained.vocab_size) != shape


def least_squares(parts: Iterable[tuple[Tensor, Tensor]], ridge: float) -> Tensor:
    """Fits the weight [outputs, inputs] of a linear layer to rows of its inputs and outputs."""
    gram = moments = torch.zeros(())
    for inputs, outputs in parts:
        gram = gram + inputs.float().T @ inputs.float()
        moments = moments + inputs.float().T @ outputs.float()
    gram.diagonal().add_(ridge * gram.diagonal().mean())
    solution: Tensor = torch.linalg.solve(gram, moments)
    return solution.T


@dataclass(frozen=True)
class Donor:
    """A trained head that is carried over to a target of another shape."""

    name: str
    head: Head

    def _check(self, target: Target) -> None:
        config = self.head.config
        trained = config.target
        problem = f"{self.name} was trained for {trained.name}, which has another shape"
        if config.kind != "eagle3":
            raise DraftheadError(f"{problem}, and only an eagle3 head can start from such a one.")
        try:
            meta_target = open_meta_target(
                trained.name, default_dtype(target.device), target.device
            )
        except DraftheadError as error:
            raise DraftheadError(
                f"{problem}. To start from it takes that model: {error}"
            ) from error
        if target.tokenizer and meta_target.tokenizer:
            is_same = extends(target.tokenizer, meta_target.tokenizer)
        else:
            is_same = target.vocab_size == meta_target.vocab_size
        if not is_same or self.head.vocab[-1] >= target.vocab_size:
            raise DraftheadError(f"{problem} and another tokenizer. Leave out head.init.")

    def body_for(self, target: Target, taps: tuple[int, ...] | None, seed: int) -> Head:
        """Returns a head with the donor's layers, which `fit` has yet to connect to the target."""
        self._check(target)
        config = replace(
            self.head.config,
            target=TargetRecord.of(target),
            layer=replace(self.head.config.layer, max_positions=target.context),
            taps=taps or self.head.default_taps(target.num_layers),
            own_outputs=0,
            own_embedding=0,
            projected_width=self.head.hidden_size,
        )
        head = build_head(config, seed)
        state = head.state_dict()
        for name, value in self.head.state_dict().items():
            if name in state and not name.startswith(("fc.", "tap_norms.", "projections.")):
                state[name] = value
        head.load_state_dict(state)
        return head

    @torch.no_grad()
    def fit(self, head: Head, corpus: Corpus) -> None:
        """Fits the projections of a calibrated head. It loads the donor's target for this."""
        assert isinstance(head, Eagle3)
        target = corpus.target
        old_target = open_target(self.head.config.target.name, device=target.device)
        if is_for_another_shape(self.head, old_target):
            raise DraftheadError(f"{old_target.name} is no longer the model of {self.name}.")
        self.head.bind(old_target)
        self._fit_tables(head, target, old_target, corpus.token_mass())
        pairs = self._fused_states(head, corpus, old_target)
        head.fc.weight.copy_(least_squares(pairs, _TAP_RIDGE))

    def _fit_tables(self, head: Head, target: Target, old_target: Target, mass: Tensor) -> None:
        assert head.projections
        donor = self.head
        weights = (mass.sqrt() + _RARE_WEIGHT).float().to(target.device)
        weights[head.vocab] += 1
        scales = weights.sqrt()[:, None]

        tokens = torch.arange(min(target.vocab_size, old_target.vocab_size), device=target.device)
        embeddings = (
            (target.embed(ids) * scales[ids], donor.reembed(old_target.embed(ids)) * scales[ids])
            for ids in tokens.split(_ROWS_AT_ONCE)
        )
        head.projections.embedding.copy_(least_squares(embeddings, _TABLE_RIDGE))

        rows = target.output_rows(head.vocab)
        old_rows = donor.own_rows[0] if donor.config.own_outputs else donor.output_rows
        outputs = rows * scales[head.vocab], old_rows * scales[head.vocab]
        head.projections.output.copy_(least_squares([outputs], _TABLE_RIDGE))

    def _fused_states(
        self, head: Eagle3, corpus: Corpus, old_target: Target
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the inputs of the new `fc` and the outputs of the donor's, for the same texts."""
        backend = choose_backend(old_target)
        num_wanted = _TOKENS_PER_INPUT * head.fc.in_features
        num_examples = len(corpus.anchors)
        order = torch.randperm(num_examples, generator=torch.Generator().manual_seed(0))
        for index in order.tolist():
            (example,) = corpus.take([index])
            assert example.states is not None
            # The donor's target cannot see images, so it reads such an answer as a text of its own.
            first = example.start if example.has_images else 0
            # Any further tokens are beyond it.
            tokens = example.tokens[first:-1][: old_target.context]
            tokens = tokens.clamp(max=old_target.vocab_size - 1)
            (old_states,) = backend.hidden_states([tokens.tolist()], self.head.config.taps)
            states = example.states[first : first + len(tokens)].to(old_states.device)
            yield head.normed_taps(states), self.head.fuse(old_states)
            num_wanted -= len(tokens)
            if num_wanted <= 0:
                return
