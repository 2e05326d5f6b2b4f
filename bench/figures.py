"""Percentiles, and numbers and tables as they are printed."""

import math
from collections.abc import Iterable, Sequence


def percentile(samples: Iterable[float], percent: int) -> float:
    """The smallest sample that `percent` of them do not exceed."""
    ordered = sorted(samples)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


def number(value: float) -> str:
    """A count in full, and a measurement to three significant digits."""
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(0, decimals)}f}"


def verdict(met: bool | None) -> str:
    return {True: "yes", False: "**no**", None: ""}[met]


def markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table that also lines up in a terminal."""
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(titles, *body, strict=True)]
    lines = [titles, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
