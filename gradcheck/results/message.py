"""A result as text for people."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gradcheck.text import listing, printable, short, subscript

if TYPE_CHECKING:
    from gradcheck.results.result import Culprit, Finding, Result

_MOST_FINDINGS = 6


def format_result(result: Result) -> str:
    modes = " and ".join(result.modes) + " mode" if result.modes else ""
    check = "" if result.check == "gradient" else result.check.replace("_", " ")
    setting = ", ".join(filter(None, (check, modes, result.backend, result.dtype)))
    lines = [f"{result.verdict.upper()}  {result.name}  {setting}"]
    if result.reason:
        lines.append(f"  {result.reason_code}: {result.reason}")
    lines += [f"  culprit  {format_culprit(culprit)}" for culprit in result.culprits]
    for finding in result.findings[:_MOST_FINDINGS]:
        lines += _format_finding(finding)
    if rest := result.findings[_MOST_FINDINGS:]:
        lines.append(f"  also wrong: {listing([f.input or f.output for f in rest])}")
    if result.right:
        resolution = result.details.get("resolution_of_right", result.resolution)
        shown = 0 < resolution < math.inf
        limit = f" (errors above {short(resolution, 1)} would have shown)" if shown else ""
        lines.append(f"  right: {listing(result.right)}{limit}")
    if result.zero:
        lines.append(f"  zero within noise: {listing(result.zero)}")
    if result.skipped:
        lines.append(f"  skipped, as constants: {listing(result.skipped)}")
    if result.intended:
        lines.append(f"  taken at their word: {listing(result.intended)}")
    if result.rounding:
        lines.append(
            f"  rounding moves a gradient by up to {short(result.rounding, 1)} of its size"
        )
    lines += [f"  {note}" for note in result.notes]
    if not result:
        lines.append(f"  reproduce with seed={result.seed}")
    return "\n".join(map(printable, lines))


def format_culprit(culprit: Culprit) -> str:
    place = f" at {culprit.source}" if culprit.source else ""
    kind = culprit.kind.replace("_", " ")
    return f"{kind} '{culprit.path or culprit.name}'{place}: {culprit.detail}"


def _format_finding(finding: Finding) -> list[str]:
    name = finding.input or finding.output
    size = math.prod(finding.shape)
    if finding.cause in ("shape", "dtype", "error") and finding.wrong is None:
        extent = "the gradient is unusable" if finding.input else "it cannot be compared"
    elif finding.wrong is None:
        extent = f"entries are wrong {finding.pattern}".replace("wrong all ", "wrong, all ")
    else:
        extent = f"{finding.wrong} of {size} entries {'is' if finding.wrong == 1 else 'are'} wrong"
        if finding.pattern and 1 < finding.wrong < size:
            extent += f": {finding.pattern}"
    mode = f", {finding.mode}" if finding.mode not in ("", "reverse") else ""
    lines = [f"  {finding.kind} '{name}' {finding.shape}{mode}: {extent}"]
    if finding.wrong is not None or finding.pattern:
        lines.append(f"    worst  {format_entry(finding)}: {_values(finding)}")
    explanation = f": {finding.explanation}" if finding.explanation else ""
    lines.append(f"    cause  {finding.cause}{explanation}")
    if finding.remark:
        lines.append(f"    note   {finding.remark}")
    return lines


def format_entry(finding: Finding) -> str:
    def place(name: str, index: tuple[int, ...], part: str) -> str:
        return name + subscript(index) + (f".{part}" if part else "")

    output = place(finding.output, finding.output_index, finding.output_part)
    source = place(finding.input, finding.input_index, finding.input_part)
    if finding.input and finding.output:
        return f"d {output} / d {source}"
    if finding.kind == "reconstruction":
        return source
    return f"gradient to {source}" if finding.input else output


def _values(finding: Finding) -> str:
    digits = 4
    while (
        digits < 17 and f"{finding.analytic:.{digits - 1}g}" == f"{finding.numeric:.{digits - 1}g}"
    ):
        digits += 1
    (got, expected), bound = finding.labels, finding.uncertainty
    text = f"{got} {finding.analytic + 0:.{digits}g}, {expected} {finding.numeric + 0:.{digits}g}"
    return f"{text} ± {short(bound, 1)}" if bound else text
