"""A benchmark's results as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from drafthead.evaluation.bench import FEWEST_PROMPTS
from drafthead.utils.console import printable

Rows = list[list[str]]
PHASES = {"graph": "captured graph"}  # where the JSON's key says less
_YARDSTICKS = {"plain": "plain decoding", "lookup-only": "prompt lookup alone"}


def _cell(text: str) -> str:
    """Puts a value on one line, with no bar that would end its cell."""
    return printable(" ".join(text.split())).replace("|", "¦")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Writes a Markdown table, padded so that it also reads well in a terminal."""
    cells = [[_cell(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in cells]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def ratio(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None or interval is None:
        return number(value, "{:.2f}×")
    return f"{value:.2f}× ({interval[0]:.2f}-{interval[1]:.2f})"


def setting(result: Mapping[str, Any]) -> str:
    mode = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    nodes = f"{result['tree_nodes']} nodes" if result["tree_nodes"] else "tuned trees"
    prompts = result["tasks"]["all"]["prompts"]
    return f"prompts: {prompts}; {nodes}, {mode}, up to {result['max_new_tokens']} new tokens"


def method_rows(result: Mapping[str, Any]) -> Rows:
    overall = result["tasks"]["all"]
    titles = ["decoding", "tokens a second", "τ", "first token, ms", "request, ms"]
    rows = [[*titles, "drafted against it", "with the prefill", "same output"]]
    for name, against in {"drafted": {}, **overall["drafted"]["against"]}.items():
        figures = overall[name]
        rows.append(
            [
                name,
                number(figures["tokens_per_second"], "{:.1f}"),
                f"{figures['tau']:.2f}",
                f"{1000 * figures['first_token_seconds']:.0f}",
                f"{1000 * figures['request_seconds']:.0f}",
                ratio(against.get("speed_up"), against.get("interval")),
                ratio(against.get("request_speed_up"), against.get("request_interval")),
                number(against.get("equal"), f"{{}} of {overall['prompts']}"),
            ]
        )
    return rows


def _task_rows(result: Mapping[str, Any]) -> Rows:
    """Lists the rows by task. A ratio without an interval is mostly noise, and is left out."""
    baselines = [f"vs {name}" for name in result["tasks"]["all"]["drafted"]["against"]]
    rows = [
        [
            "task",
            "prompts",
            "τ",
            "passes that accept 1, 2, … drafts",
            "positions a token",
            *baselines,
        ]
    ]
    for task, figures in result["tasks"].items():
        drafted = figures["drafted"]
        against = drafted["against"].values()
        rows.append(
            [
                task,
                str(figures["prompts"]),
                f"{drafted['tau']:.2f}",
                " ".join(f"{share:.0%}" for share in drafted["acceptance_by_depth"][:6]) or "-",
                number(drafted["positions_per_token"], "{:.2f}"),
                *(
                    ratio(other["speed_up"], other["interval"]) if other["interval"] else "-"
                    for other in against
                ),
            ]
        )
    return rows


def sweep_rows(sweep: Sequence[Mapping[str, Any]]) -> Rows:
    rows = [["batch", "drafted, tokens a second", "plain", "speed-up", "τ", "positions a token"]]
    for point in sweep:
        rows.append(
            [
                str(point["batch"]),
                number(point["drafted"], "{:.0f}"),
                number(point["plain"], "{:.0f}"),
                number(point["speed_up"], "{:.2f}×"),
                number(point["tau"], "{:.2f}"),
                number(point["positions_per_token"], "{:.2f}"),
            ]
        )
    return rows


def verdict(result: Mapping[str, Any]) -> str:
    """Says in one sentence whether the drafter beats what needs no training."""
    against = result["tasks"]["all"]["drafted"]["against"]
    compared = {label: against[name] for name, label in _YARDSTICKS.items() if name in against}
    drafter = result["drafter"]
    if not compared:
        return f"To learn whether {drafter} pays here, run with --against plain lookup-only."
    if not all(other["interval"] for other in compared.values()):
        return (
            f"Whether {drafter} pays here cannot be told from fewer than {FEWEST_PROMPTS} answers."
        )
    speeds = " and ".join(
        f"{other['speed_up']:.2f}× as fast as {label}" for label, other in compared.items()
    )
    if all(other["interval"][0] > 1 for other in compared.values()):
        return f"Here {drafter} pays: decoding is {speeds}."
    if any(other["interval"][1] < 1.05 for other in compared.values()):
        return f"Here {drafter} does not pay: decoding is {speeds}."
    return f"It takes more prompts to tell whether {drafter} pays here: decoding is {speeds}."


def bench_report(result: Mapping[str, Any]) -> str:
    lengths = result["tasks"]["all"]["drafted"]["tau_by_position"].items()
    phases = ", ".join(
        f"{PHASES.get(phase, phase)} {1000 * seconds:.1f}"
        for phase, seconds in result["step_phases"].items()
    )
    costs = ", ".join(
        f"{nodes}: {1000 * seconds:.1f}" for nodes, seconds in result["pass_seconds"].items()
    )
    remarks = [
        f"τ is the acceptance length. Brackets hold 95% intervals, which take {FEWEST_PROMPTS} prompts or more.",
        "τ by length of text: "
        + ", ".join(f"{value:.2f} up to {limit}" for limit, value in lengths),
        f"A step, in ms: {phases}",
        f"A target pass by nodes, in ms: {costs}",
        f"Drafting adds {result['added_bytes'] / 1e6:.1f} MB to a target of {result['target_bytes'] / 1e6:.0f} MB.",
    ]
    parts = [
        f"{result['engine']}\n{setting(result)}",
        table(method_rows(result)),
        table(_task_rows(result)),
    ]
    if result["sweep"]:
        parts.append(table(sweep_rows(result["sweep"])))
    return "\n\n".join([*parts, "\n".join(remarks), verdict(result)])
