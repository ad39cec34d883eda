"""Numbers, indices and lists as short text."""

from __future__ import annotations

import math


def printable(text: str) -> str:
    """Escapes whatever a terminal would obey rather than show."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def short(number: float, digits: int = 2) -> str:
    if number == 0 or not math.isfinite(number):
        return f"{number:g}"
    mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    exponent = math.floor(math.log10(value := min(max(value, 1e-300), 1e300)))
    return next(v for k in (1, 2, 5, 10) if (v := float(f"{k}e{exponent}")) >= value)


def subscript(index: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, index))}]" if index else ""


def listing(names: list[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
