"""Defines what /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from drafthead.inference.outputs import StepOutput

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Registered:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"drafthead_{name}", description, labels, registry=self.registry)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"drafthead_{name}", description, registry=self.registry)


class LearningMetrics(_Registered):
    def __init__(self) -> None:
        super().__init__()
        self.up = self._gauge("learner_up", "1 once the learner has started, until it ends.")
        self.steps = self._gauge("learner_steps", "Training steps since the start.")
        self.recorded = self._counter("recorded_choices", "Choices that became examples.")
        self.swaps = self._counter("head_swaps", "New heads that were swapped in.")
        self.gain = self._gauge(
            "learning_gain", "The product of the factors by which new heads raised held-out τ."
        )
        self.gain.set(1)
        self.held_out_length = self._gauge(
            "held_out_acceptance_length", "The served head's, at the last comparison."
        )
        self.candidate_length = self._gauge(
            "candidate_acceptance_length", "The learner's head's, at the last comparison."
        )


class Metrics(_Registered):
    def __init__(self) -> None:
        super().__init__()
        self.requests = self._counter("requests", "Completion requests that have ended.", "outcome")
        self.in_flight = self._gauge("choices_in_hand", "Choices that run or wait.")
        self.first_token = Histogram(
            "drafthead_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=self.registry,
        )
        self._prompt = self._counter("prompt_tokens", "Prompt tokens of finished choices.")
        self._cached = self._counter("cached_tokens", "Prompt tokens that were reused.")
        self._generated = self._counter("generated_tokens", "Tokens generated.")
        self._steps = self._counter(
            "decode_steps", "Decode steps, counted for each choice in them."
        )
        self._accepted = self._counter(
            "accepted_tokens", "Tokens that decode steps gave beyond one each."
        )
        self._num_steps = 0
        self._num_accepted = 0
        length = self._gauge(
            "acceptance_length", "Tokens for each decode step of a choice, since the start."
        )
        length.set_function(lambda: 1 + self._num_accepted / max(self._num_steps, 1))

    def observe(self, output: StepOutput) -> None:
        if output.error:
            return
        self._generated.inc(len(output.tokens))
        if output.phase == "decode":
            accepted = len(output.tokens) - 1
            self._steps.inc()
            self._accepted.inc(accepted)
            self._num_steps += 1
            self._num_accepted += accepted
        if output.completion:
            self._prompt.inc(output.completion.prompt_tokens)
            self._cached.inc(output.completion.cached_tokens)
