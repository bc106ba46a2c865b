"""Measures τ under the match and ratio rules, with SmolLM2-135M drafting for SmolLM2-360M."""

from drafthead.evaluation.prompts import builtin_prompts
from drafthead.inference import Engine
from drafthead.targets.loading.pretrained import load_target


def main() -> None:
    target, small = (
        load_target(f"HuggingFaceTB/SmolLM2-{size}-Instruct") for size in ("360M", "135M")
    )
    prompts = [tokens for _, tokens in builtin_prompts(target)] * 2
    for rule in "match", "ratio":
        engine = Engine.from_pretrained(
            None, target.model, tree_nodes=5, draft_model=small.model, acceptance=rule
        )
        for temperature in 0.7, 1.0:
            done = engine.generate(prompts, 96, temperature=temperature, seed=0)
            tokens = sum(len(one.token_ids) - 1 for one in done)
            steps = sum(one.steps for one in done)
            print(
                f"{rule}, temperature {temperature}: τ {tokens / steps:.2f} over {tokens} tokens",
                flush=True,
            )


if __name__ == "__main__":
    main()
