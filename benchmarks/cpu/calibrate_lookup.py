"""Fits prompt lookup's constants on a run's held-out answers, and checks the present ones."""

from argparse import ArgumentParser
from pathlib import Path

import torch

from drafthead.heads.checkpoint import load_head
from drafthead.inference.sampling.sampler import SHARPNESS
from drafthead.inference.spec_decode.ngram import NgramIndex, log_odds, sigmoid
from drafthead.inference.spec_decode.select import head_drafter
from drafthead.targets.backends.select import choose_backend
from drafthead.targets.kv_cache.batch import HostBatch
from drafthead.targets.kv_cache.cache import KVSequence
from drafthead.targets.loading.pretrained import load_target
from drafthead.training.data.store import Shard


def fit(features: list[tuple[float, ...]], right: list[bool]) -> list[float]:
    """Fits a logistic regression by Newton's method, with the intercept first."""
    x = torch.tensor([(1, *row) for row in features]).double()
    y = torch.tensor(right).double()
    weights = x.new_zeros(x.shape[1])
    for _ in range(20):
        p = (x @ weights).sigmoid()
        weights += torch.linalg.solve(x.T @ (x * (p * (1 - p))[:, None]), x.T @ (y - p))
    return [round(weight, 2) for weight in weights.tolist()]


@torch.inference_mode()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("head")
    parser.add_argument("answers", type=Path, help="held-out.safetensors, from the data of a run")
    arguments = parser.parse_args()
    stored = load_head(arguments.head)
    shard = Shard(arguments.answers)
    target = load_target(stored.head.config.target.name, device="cpu")
    backend = choose_backend(target)
    drafter = head_drafter(stored.bind(target).freeze(target.dtype), target)
    places = {token: place for place, token in enumerate(drafter.vocab_ids or [])}
    cases = []  # (guess, the head's chance for it, whether it was right)
    for example in (shard.read(index) for index in range(len(shard))):
        tokens = example.tokens.tolist()
        text = NgramIndex()
        states = backend.hidden_states([tokens[:-1]], drafter.taps)[0][None]
        cached = HostBatch([KVSequence.alone(len(tokens) + (drafter.max_depth or 0))])
        drafter.prefill(
            cached.sequences[0], tokens[: example.start + 1], states[:, : example.start]
        )
        for root in range(example.start, len(tokens) - 1):
            text.extend(tokens[text.size : root + 1])
            if guess := text.guess():
                logits = drafter.begin(cached, example.tokens[root, None]).logits[0, 0]
                chances = (logits / SHARPNESS).softmax(0)
                chance = float(chances[places[guess.token]]) if guess.token in places else None
                cases.append((guess, chance, guess.token == tokens[root + 1]))
            drafter.commit(cached, example.tokens[None, root + 1, None], states[:, root, None], [1])

    alone = fit([guess.features for guess, _, _ in cases], [right for *_, right in cases])
    odds = [
        (alone[0] + alone[1] * g.features[0] + alone[2] * g.features[1], q, right)
        for g, q, right in cases
    ]
    inside, outside = (
        [case for case in odds if (case[1] is None) == wanted] for wanted in (False, True)
    )
    print(f"{len(cases)} guesses\nALONE = {alone}")
    print(
        "WITH_HEAD =",
        fit([(z, log_odds(q)) for z, q, _ in inside], [right for *_, right in inside]),
    )
    print("OUTSIDE_HEAD =", fit([(z,) for z, *_ in outside], [right for *_, right in outside]))
    for name, chance_of in (
        ("alone", lambda g, q: sigmoid(g.odds)),
        ("with the head", lambda g, q: g.probability(q)),
    ):
        said, came = torch.tensor([(chance_of(guess, q), right) for guess, q, right in cases]).T
        fifths = [(said * 5).long().clamp(max=4) == fifth for fifth in range(5)]
        print(
            f"{name}, said → came true:",
            *(f"{said[i].mean():.2f} → {came[i].mean():.2f} " for i in fifths),
        )


if __name__ == "__main__":
    main()
