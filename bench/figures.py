"""Percentiles, and the formatting of numbers and tables, for every benchmark."""

import math
from collections.abc import Iterable, Sequence


def percentile(samples: Iterable[float], percent: int) -> float:
    """The smallest sample that at least `percent` per cent of the samples do not exceed."""
    ordered = sorted(samples)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


def number(value: float) -> str:
    """Formats an integer in full, and a float to three significant digits."""
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(0, decimals)}f}"


def verdict(met: bool | None) -> str:
    """Formats whether a target is met. None means that the row has no target."""
    return {True: "yes", False: "**no**", None: ""}[met]


def markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Formats a Markdown table, padded so that it also lines up in a terminal."""
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(titles, *body, strict=True)]
    lines = [titles, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
