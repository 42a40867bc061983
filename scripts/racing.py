"""Times a load on two servers in turn, and reports the ratio."""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from tensorfold.probe.client import Client
from tensorfold.probe.loads import Bench

HEADER = "| Load | tfrank | Peer | Ratio | Spread | Target | Of the limit |\n|---|---|---|---|---|---|---|"

Load = Callable[[Client, int], float]  # from a seed, so that both servers get the same prompts


class Row(NamedTuple):
    name: str
    load: Load
    target: float | None = None
    limit: Callable[[], float] | None = None  # measures the most that the hardware could give just now
    unit: str = "tokens/s"
    pairs_factor: int = 1  # more where the noise of a few pairs is wider than the way to the target


class Result(NamedTuple):
    row: Row
    ratios: list[float]


def streams(count: int, tokens: int = 96) -> Load:
    return lambda client, seed: Bench(client, seed * count).streams(count, tokens)["tokens_per_second"]


def race(row: Row, ours: Client, theirs: Client, pairs: int) -> Result:
    """Prints a line of the table."""
    figures: dict[Client, list[float]] = {ours: [], theirs: []}
    shares = []
    for client in figures:
        streams(1, 8)(client, random.getrandbits(64))  # to warm up
    for pair in range(pairs * row.pairs_factor):
        seed = random.getrandbits(64)
        for client in (ours, theirs) if pair % 2 else (theirs, ours):
            figures[client].append(row.load(client, seed))
            if client is ours and row.limit is not None:
                shares.append(figures[ours][-1] / row.limit())
    both = zip(figures[ours], figures[theirs], strict=True)
    ratios = [their / our if row.unit == "s" else our / their for our, their in both]
    cells = [
        *(f"{statistics.median(values):.3g} {row.unit}" for values in figures.values()),
        f"{statistics.median(ratios):.2f}",
        f"{min(ratios):.2f}-{max(ratios):.2f}",
        f"{row.target or ''}",
        f"{statistics.median(shares):.0%}" if shares else "",
    ]
    print(f"| {row.name} | {' | '.join(cells)} |", flush=True)
    return Result(row, ratios)


def draw_chart(results: Sequence[Result], path: Path) -> None:
    """Bars from 1 to each median ratio on a log scale, with the spread as a line and the target as a tick."""
    left, row_height, top = 390, 28, 40
    ratios = [1.0, *(ratio for result in results for ratio in (*result.ratios, result.row.target or 1))]
    least, most, bottom = min(ratios), max(ratios), top + row_height * len(results)

    def x(ratio: float) -> int:
        return round(left + 380 * math.log(ratio / least) / math.log(most / least))

    def line(x1: int, y1: int, x2: int, y2: int, colour: str, width: int) -> str:
        return f'<path d="M{x1} {y1}L{x2} {y2}" stroke="{colour}" stroke-width="{width}"/>'

    marks = [
        '<text x="16" y="22">tfrank over its peer: median (bar), spread (line) and target (red), on a log scale</text>'
    ]
    for index, (row, ratios) in enumerate(results):
        y, median = top + row_height * index + row_height // 2, statistics.median(ratios)
        marks += [
            f'<text x="16" y="{y + 5}">{escape(row.name.replace("`", ""))}</text>',
            line(x(1), y, x(median), y, "#a5b4fc", 18),
            line(x(min(ratios)), y, x(max(ratios)), y, "#1e1b4b", 1),
            line(x(row.target), y - 11, x(row.target), y + 11, "#dc2626", 2) if row.target else "",
            f'<text x="786" y="{y + 5}">{median:.2f}&#215;</text>',
        ]
    marks += [line(x(1), top, x(1), bottom, "#555", 1), f'<text x="{x(1) - 8}" y="{bottom + 16}">1&#215;</text>']
    frame = (
        f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 {bottom + 28}" font-family="sans-serif" font-size="13"'
    )
    path.write_text(
        "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *marks, "</svg>\n"])
    )
