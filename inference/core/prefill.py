"""One chunk of a request's prefill. The last one gives its next token."""

import torch
from torch import Tensor

from drafthead.inference.batch import StepResult, TokenLogprobs
from drafthead.inference.sampling.grammar_state import Guide
from drafthead.inference.sampling.logprobs import Logprobs
from drafthead.inference.sampling.sampler import Sampler
from drafthead.inference.spec_decode.drafter import Drafter
from drafthead.inference.state import RequestState
from drafthead.targets.backends.base import Backend, select_taps


def _chunk_end(backend: Backend, state: RequestState, chunk: int | None) -> int:
    length = len(state.tokens)
    # Past the threshold of a length-dependent RoPE, every token depends on the whole text's length.
    if chunk is None or (backend.threshold and length > backend.threshold):
        return length
    return min(state.num_read + chunk, length)


def _logprobs(logits: Tensor, tokens: list[int], k: int) -> list[TokenLogprobs]:
    ids = torch.tensor([tokens], dtype=torch.long, device=logits.device)
    return Logprobs.of(logits[:, : len(tokens)], ids, k).read(0, len(tokens), k)


def _masked(logits: Tensor, guide: Guide | None) -> Tensor:
    if guide is None:
        return logits
    mask = guide.next_mask()
    if mask is None:
        assert guide.error
        raise guide.error
    return logits.masked_fill(torch.from_numpy(~mask).to(logits.device), -torch.inf)


def prefill_chunk(
    backend: Backend,
    drafter: Drafter | None,
    state: RequestState,
    taps: tuple[int, ...],
    chunk: int | None,
) -> StepResult:
    """Reads at most `chunk` more tokens, where the target allows."""
    request = state.request
    k = request.params.logprobs
    start = state.num_read
    end = _chunk_end(backend, state, chunk)
    scores_prompt = request.params.prompt_logprobs and not state.sampling.num_generated
    output = backend.prefill(
        request.id, state.tokens[:end], start, taps, end - start if scores_prompt else 1
    )
    state.num_unread -= end - start

    if drafter:
        state.hold(select_taps(output.hidden_states[0], taps, drafter.taps))
    if request.taps:
        state.recorded.append(select_taps(output.hidden_states[0], taps, request.taps))
    prompt_logprobs = None
    if scores_prompt:
        prompt_logprobs = _logprobs(output.logits, state.tokens[start + 1 : end + 1], k or 0)
    if state.num_unread:
        return StepResult([], num_prefilled=end - start, prompt_logprobs=prompt_logprobs)

    logits = output.logits[:, -1:]
    sampler = Sampler([state.sampling], backend.target.vocab_size, backend.target.device)
    tokens = [int(sampler.draw(sampler.process(_masked(logits, state.guide)), 0))]
    hidden_states = None
    if request.taps:
        hidden_states = torch.cat(state.recorded)
        state.recorded = [hidden_states]
    return StepResult(
        tokens,
        logprobs=None if k is None else _logprobs(logits, tokens, k),
        hidden_states=hidden_states,
        num_prefilled=end - start,
        prompt_logprobs=prompt_logprobs,
    )
