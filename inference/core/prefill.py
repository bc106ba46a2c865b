"""Turns the target's output for a chunk of a prompt into the request's output."""

import torch
from torch import Tensor

from drafthead.inference.core.sequence import Sequence
from drafthead.inference.outputs import StepOutput, TokenLogprobs
from drafthead.inference.sampling.grammar_state import GrammarState
from drafthead.inference.sampling.logprobs import Logprobs
from drafthead.inference.sampling.sampler import Sampler


def _logprobs(logits: Tensor, tokens: list[int], k: int) -> list[TokenLogprobs]:
    ids = torch.tensor([tokens], dtype=torch.long, device=logits.device)
    return Logprobs.of(logits[:, : len(tokens)], ids, k).read(0, len(tokens), k)


def _masked(logits: Tensor, grammar: GrammarState | None) -> Tensor:
    if grammar is None:
        return logits
    mask = grammar.next_mask()
    if mask is None:
        assert grammar.error
        raise grammar.error
    return logits.masked_fill(torch.from_numpy(~mask).to(logits.device), -torch.inf)


def prefill_output(sequence: Sequence, logits: Tensor) -> StepOutput:
    """Scores the chunk if the request asks for that, and after the last draws the next token."""
    request = sequence.request
    k = request.params.logprobs
    end = sequence.target_kv.length
    output = StepOutput(request.id, "prefill", [])
    if sequence.scores_prompt:
        following = sequence.tokens[end - logits.shape[1] + 1 : end + 1]
        output.prompt_logprobs = _logprobs(logits, following, k or 0)
    if end < len(sequence.tokens):
        return output
    logits = logits[:, -1:]
    sampler = Sampler([sequence.sampling], logits.shape[-1], logits.device)
    output.tokens = [int(sampler.draw(sampler.process(_masked(logits, sequence.grammar)), 0))]
    if k is not None:
        output.logprobs = _logprobs(logits, output.tokens, k)
    if request.taps:
        output.hidden_states = sequence.recorded.read(request.taps, 0, end)
    return output
