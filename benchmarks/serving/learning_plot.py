"""Draws results of `learning_curve.py` as an SVG file."""

import json
import math
from argparse import ArgumentParser
from html import escape
from pathlib import Path
from typing import Any

WIDTH, HEIGHT = 560, 300
LEFT, RIGHT, TOP, BOTTOM = 52, 510, 34, 256  # of the plot's area
COLOURS = ("#0b62b0", "#c2570c", "#2f7d32", "#7b3fa0")
TAU_TICK = 0.5


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#333") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def plot(results: list[dict[str, Any]]) -> str:
    points = [point for result in results for point in result["points"]]
    most_minutes = max(point["minutes"] for point in points)
    num_ticks = math.floor((max(point["tau"] for point in points) - 1) / TAU_TICK) + 1

    def x(minutes: float) -> float:
        return LEFT + (RIGHT - LEFT) * minutes / most_minutes

    def y(tau: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (tau - 1) / (num_ticks * TAU_TICK)

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 18, "τ on unseen requests", "start"),
        text((LEFT + RIGHT) / 2, HEIGHT - 8, "minutes of traffic"),
    ]
    for tick in range(num_ticks + 1):
        tau = 1 + tick * TAU_TICK
        parts.append(f'<path d="M{LEFT} {y(tau):.1f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 8, y(tau) + 4, f"{tau:.1f}", "end"))
    for minutes in range(0, int(most_minutes) + 1, max(round(most_minutes / 4), 1)):
        parts.append(text(x(minutes), BOTTOM + 18, str(minutes)))
    for index, result in enumerate(results):
        colour = COLOURS[index % len(COLOURS)]
        line = " ".join(f"{x(p['minutes']):.1f},{y(p['tau']):.1f}" for p in result["points"])
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        last = result["points"][-1]
        label = f"{last['tau']:.2f}"
        parts.append(text(x(last["minutes"]) + 6, y(last["tau"]) + 4, label, "start", colour))
        start = "nothing" if result["head"] == "lookup" else Path(result["head"]).name
        row = BOTTOM - 8 - 16 * (len(results) - 1 - index)
        parts.append(text(RIGHT, row, f"from {start}", "end", colour))
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    header = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([header, *parts, "</svg>", ""])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    results = [json.loads(path.read_bytes()) for path in arguments.results]
    arguments.out.write_text(plot(results), encoding="utf-8")


if __name__ == "__main__":
    main()
