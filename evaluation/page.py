"""A benchmark's results as one page that loads nothing and runs nothing.

The template escapes all that it is given.
"""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from drafthead.evaluation.report import PHASES, method_rows, setting, sweep_rows, verdict
from drafthead.utils.console import printable


def _bars(values: Mapping[Any, float | None], form: str, full: float = 0) -> list[dict[str, Any]]:
    known = {label: value for label, value in values.items() if value is not None}
    full = max([full, *known.values()]) or 1
    return [
        {"label": label, "share": value / full, "text": form.format(value)}
        for label, value in known.items()
    ]


def bench_page(result: dict[str, Any]) -> str:
    tasks = {task: figures["drafted"] for task, figures in result["tasks"].items()}
    overall = tasks["all"]
    baseline = next(iter(overall["against"]), None)
    if baseline and overall["against"][baseline]["interval"]:
        compared = {task: figures["against"][baseline] for task, figures in tasks.items()}
        ratios = {task: other["speed_up"] for task, other in compared.items() if other["interval"]}
        first = f"Speed-up by task, against {baseline}", _bars(ratios, "{:.2f}×")
    else:
        first = (
            "τ by task",
            _bars({task: figures["tau"] for task, figures in tasks.items()}, "{:.2f}"),
        )
    depths = {
        f"{depth} or more": share
        for depth, share in enumerate(overall["acceptance_by_depth"][:8], 1)
    }
    passes = {
        f"{nodes} node{'s' * (int(nodes) > 1)}": 1000 * cost
        for nodes, cost in result["pass_seconds"].items()
    }
    phases = {
        PHASES.get(phase, phase): 1000 * seconds for phase, seconds in result["step_phases"].items()
    }
    charts = [
        first,
        ("Passes by drafts accepted", _bars(depths, "{:.0%}", 1)),
        ("A target pass by tree size", _bars(passes, "{:.1f} ms")),
        ("Where a step's time goes", _bars(phases, "{:.2f} ms", sum(phases.values()))),
    ]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["printable"] = printable
    template = environment.from_string(
        (files("drafthead.evaluation") / "page.html").read_text(encoding="utf-8")
    )
    tables = {"Ways of decoding": method_rows(result)}
    tables |= {"Full batches": sweep_rows(result["sweep"])} if result["sweep"] else {}
    return template.render(
        result=result,
        overall=overall,
        setting=setting(result),
        verdict=verdict(result),
        charts=charts,
        tables=tables,
    )
