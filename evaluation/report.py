"""A benchmark's results as text."""

from collections.abc import Sequence
from typing import Any


def table(rows: Sequence[Sequence[str]]) -> str:
    """In Markdown, padded so that it also reads well in a terminal."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def setting(result: dict[str, Any]) -> str:
    mode = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    nodes = f"{result['tree_nodes']} nodes" if result["tree_nodes"] else "tuned trees"
    return f"{nodes}, {mode}, up to {result['max_new_tokens']} new tokens"


def contender_rows(result: dict[str, Any]) -> list[list[str]]:
    overall = result["tasks"]["all"]
    rows = [["decoding", "tokens a second", "τ", "first token, ms", "drafted against it", "same output"]]
    for name, against in {"drafted": {}, **overall["drafted"]["against"]}.items():
        mine = overall[name]
        rows.append(
            [
                name,
                number(mine["tokens_per_second"], "{:.1f}"),
                f"{mine['tau']:.2f}",
                f"{1000 * mine['first_token_seconds']:.0f}",
                number(against.get("speed_up"), "{:.2f}×"),
                number(against.get("equal"), f"{{}} of {overall['prompts']}"),
            ]
        )
    return rows


def _task_rows(result: dict[str, Any]) -> list[list[str]]:
    baselines = [f"vs {name}" for name in result["tasks"]["all"]["drafted"]["against"]]
    rows = [["task", "τ", "passes that accept 1, 2, … drafts", "positions a token", "tokens a second", *baselines]]
    for task, figures in result["tasks"].items():
        drafted = figures["drafted"]
        rows.append(
            [
                task,
                f"{drafted['tau']:.2f}",
                " ".join(f"{share:3.0%}" for share in drafted["acceptance_by_depth"][:6]) or "-",
                number(drafted["positions_per_token"], "{:.2f}"),
                number(drafted["tokens_per_second"], "{:.1f}"),
                *(number(other["speed_up"], "{:.2f}×") for other in drafted["against"].values()),
            ]
        )
    return rows


def sweep_rows(sweep: Sequence[dict[str, Any]]) -> list[list[str]]:
    forms = {"batch": "{}", "drafted": "{:.0f}", "plain": "{:.0f}", "speed_up": "{:.2f}×", "tau": "{:.2f}"}
    forms |= {"positions_per_token": "{:.2f}"}
    titles = ["batch", "drafted, tokens a second", "plain", "speed-up", "τ", "positions a token"]
    return [titles, *([number(point[key], form) for key, form in forms.items()] for point in sweep)]


def bench_report(result: dict[str, Any]) -> str:
    lengths = result["tasks"]["all"]["drafted"]["tau_by_position"].items()
    phases = ", ".join(f"{phase} {1000 * seconds:.1f}" for phase, seconds in result["step_phases"].items())
    costs = ", ".join(f"{nodes}: {1000 * seconds:.1f}" for nodes, seconds in result["pass_seconds"].items())
    remarks = [
        "τ by length of text: " + ", ".join(f"{value:.2f} up to {limit}" for limit, value in lengths),
        f"A step, in ms: {phases}",
        f"A target pass by nodes, in ms: {costs}",
        f"Drafting adds {result['added_bytes'] / 1e6:.1f} MB to a target of {result['target_bytes'] / 1e6:.0f} MB.",
    ]
    tables = [contender_rows(result), _task_rows(result), *([sweep_rows(result["sweep"])] if result["sweep"] else [])]
    return "\n\n".join([f"{result['engine']}\n{setting(result)}", *map(table, tables), "\n".join(remarks)])
