"""Times answers that were predicted, or given before in the same scope, against the first time.

The cases take turns. Each has a cached prompt, and the time is that of the whole request.
"""

import statistics
import time
from argparse import ArgumentParser
from collections import defaultdict

from drafthead.cli.options import add_engine_options, load_engine_core
from drafthead.evaluation.report import table
from drafthead.inference import Completion, Engine

PROMPTS = [
    "Write a Python class for a bank account, with deposits, withdrawals and transfers.",
    "Write a Python script that counts the words in a file and prints the ten most common.",
    "List twenty things to pack for a week of hiking, one on each line.",
    "Explain how a lighthouse works, and why ships needed them.",
]
OTHER_LINE = "    something = else_entirely(42)  # as it was before the edit"


def with_changed_lines(text: str) -> str:
    """Replaces every tenth line that is not blank, or a middle one if there are few."""
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    for index in filled[4::10] or [filled[len(filled) // 2]]:
        lines[index] = OTHER_LINE
    return "\n".join(lines)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_engine_options(parser, max_new_tokens=192)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    engine = Engine(load_engine_core(arguments))
    print(engine.summary)

    def ask(prompt: str, count: int = arguments.max_new_tokens, **settings: str) -> Completion:
        return engine.generate(prompt, count, temperature=0, **settings)[0]

    answers = [ask(prompt) for prompt in PROMPTS]
    seconds = defaultdict(list)
    steps = defaultdict(int)
    for turn in range(arguments.rounds):
        for index, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True)):
            scope = {"cache_salt": f"{turn} {index}"}
            ask(prompt, 1, **scope)
            cases = [
                ("no prediction", {}),
                ("a wrong prediction", {"prediction": answers[index - 2].text}),
                ("the exact prediction", {"prediction": answer.text}),
                ("a tenth of its lines changed", {"prediction": with_changed_lines(answer.text)}),
            ]
            pair = [("first in a scope", scope), ("repeated in that scope", scope)]
            for name, settings in (cases[::-1] if turn % 2 else cases) + pair:
                started = time.perf_counter()
                done = ask(prompt, **settings)
                seconds[name].append(time.perf_counter() - started)
                steps[name] += done.steps
                assert done.token_ids == answer.token_ids

    tokens = arguments.rounds * sum(len(answer.token_ids) for answer in answers)
    rows = [["case", "tokens/s", "τ", "speed-up", "median", "least"]]
    for name, own in seconds.items():
        base = seconds["first in a scope" if "scope" in name else "no prediction"]
        ratios = [theirs / ours for theirs, ours in zip(base, own, strict=True)]
        figures = [(tokens - len(own)) / steps[name], sum(base) / sum(own)]
        figures += [statistics.median(ratios), min(ratios)]
        rows.append([name, f"{tokens / sum(own):.0f}", *(f"{x:.2f}" for x in figures)])
    print(table(rows))


if __name__ == "__main__":
    main()
