"""A benchmark's results as text."""

from collections.abc import Sequence
from typing import Any


def table(rows: Sequence[Sequence[str]]) -> str:
    """In Markdown, padded so that it also reads well in a terminal."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def bench_report(result: dict[str, Any]) -> str:
    baselines = list(result["tasks"]["all"]["drafted"]["against"])
    names = ["drafted", *baselines]
    speed = [["task", *(f"{name} tok/s" for name in names), *(f"vs {name}" for name in baselines), "first token, ms"]]
    quality = [["task", "τ", "passes that accept 1, 2, … drafts", *(f"equal to {name}" for name in baselines)]]
    for task, figures in result["tasks"].items():
        drafted, against = figures["drafted"], figures["drafted"]["against"].values()
        speeds = [_number(figures[name]["tokens_per_second"], "{:.1f}") for name in names]
        waits = " / ".join(f"{1000 * figures[name]['first_token_seconds']:.0f}" for name in names)
        speed.append([task, *speeds, *(_number(other["speed_up"], "{:.2f}×") for other in against), waits])
        depths = " ".join(f"{share:3.0%}" for share in drafted["acceptance_by_depth"][:6])
        equal = [_number(other["equal"], f"{{}} of {figures['prompts']}") for other in against]
        quality.append([task, f"{drafted['tau']:.2f}", depths or "-", *equal])
    mode = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    nodes = f"{result['tree_nodes']} nodes, {mode}, up to {result['max_new_tokens']} new tokens"
    memory = f"Drafting adds {result['added_bytes'] / 1e6:.1f} MB to a target of {result['target_bytes'] / 1e6:.0f} MB."
    lengths = result["tasks"]["all"]["drafted"]["tau_by_position"].items()
    fading = "τ by length of text: " + ", ".join(f"{value:.2f} up to {limit}" for limit, value in lengths)
    return "\n\n".join([f"{result['engine']}\n{nodes}", table(quality), fading, table(speed), memory])
