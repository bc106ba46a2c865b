"""Calls any family's own forward, with hooks for its taps and packed weights for its products."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from drafthead.targets.backends.base import Taps, TargetOutput, join_taps
from drafthead.targets.kernels.cpu.linear import pack_layers
from drafthead.targets.models.rotary import length_threshold
from drafthead.targets.target import Target, model_lock
from drafthead.targets.vision.images import ImageChunk
from drafthead.utils.errors import DraftheadError


@contextmanager
def overriding(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Overrides modules' `forward` within a block, except where another library's hook does."""
    free = [module for module in forwards if "forward" not in vars(module)]
    try:
        for module in free:
            vars(module)["forward"] = forwards[module]
        yield
    finally:
        for module in free:
            vars(module).pop("forward", None)


class HFModel:
    """Calls the model and leaves it as it was, so its `generate` is an independent baseline."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.packed = pack_layers(target.model)
        self.accepts = inspect.signature(target.model.forward).parameters
        self._cache_name = next(
            (n for n in ("cache", "cache_params") if n in self.accepts), "past_key_values"
        )
        self.rope_threshold = length_threshold(target.config)
        # Phi-3's `generate` reads the whole text again when it crosses the LongRoPE threshold.
        rereads = "prepare_inputs_for_generation" in vars(type(target.model))
        marked = getattr(target.config, "original_max_position_embeddings", None)
        self.reread_at = marked if rereads and marked == self.rope_threshold else None

    def __call__(
        self,
        tokens: Tensor,
        cache: Any,
        taps: Taps,
        num_logits: int,
        images: ImageChunk | None = None,
        **inputs: Any,
    ) -> TargetOutput:
        if images and images.mrope:
            inputs["position_ids"] = images.mrope.positions[:, None].to(tokens.device)
        found: dict[int, Tensor] = {}
        inputs[self._cache_name] = cache
        # Gemma 4 leaves tokens without logits out of its last layers, and so out of the taps there.
        skips_tokens = getattr(self.target.config, "num_kv_shared_layers", 0)
        if "logits_to_keep" in self.accepts and not (taps and skips_tokens):
            inputs["logits_to_keep"] = num_logits
        with ExitStack() as stack:
            stack.enter_context(model_lock(self.target.model))
            stack.enter_context(overriding(self.packed))
            for tap in taps:
                stack.callback(self._hook(tap, found).remove)
            if images:
                embedding = self.target.embedding
                stack.enter_context(
                    embedding.register_forward_hook(lambda *x: images.embedded(x[2]))
                )
            output = self.target.model(input_ids=tokens, use_cache=True, return_dict=True, **inputs)
        states = [self._checked(tap, found.get(tap), tokens) for tap in taps]
        logits = output.logits[:, -num_logits:].to(tokens.device)
        return TargetOutput(logits, join_taps(states, tokens))

    def _checked(self, tap: int, state: Tensor | None, tokens: Tensor) -> Tensor:
        """Returns one hidden state for each token, though a family may have several streams."""
        target = self.target
        # Gemma 3n's, which attention reads.
        active_stream = getattr(target.config, "altup_active_idx", None)
        if state is not None and state.ndim == 4 and active_stream is not None:
            state = state[active_stream]
        if state is None:
            raise DraftheadError(
                f"{target.name} does not run layer {tap}, so a head cannot read its hidden state."
            )
        # The final state may be projected to the embedding's width, as in OPT.
        width = state.shape[-1] if tap == target.num_layers else target.hidden_size
        if state.shape == (*tokens.shape, width):
            return state
        raise DraftheadError(
            f"hidden state {tap} of {target.name} has shape {list(state.shape)}, not {[*tokens.shape, width]}: "
            "a head reads one residual stream. Try a kind that reads only the final state, such as eagle or medusa."
        )

    def _hook(self, tap: int, found: dict[int, Tensor]) -> RemovableHandle:
        """Records a tap by a hook, since releases read `output_hidden_states=[i]` differently."""

        def keep_input(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            found[tap] = args[0] if args else kwargs["hidden_states"]

        def keep_output(_: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
            found[tap] = output if isinstance(output, Tensor) else output[0]

        decoder: nn.Module = self.target.decoder
        if tap == self.target.num_layers:
            return decoder.register_forward_hook(keep_output)
        if tap == self.target.num_layers + 1:  # the last layer's output, before the final norm
            return self.target.layers[-1].register_forward_hook(keep_output)
        return self.target.layers[tap].register_forward_pre_hook(keep_input, with_kwargs=True)
