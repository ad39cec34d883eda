"""The verdict and the resolution of each case of the corpus, as last accepted.

A change that is meant to alter them runs `python tests/corpus/snapshot.py`, and the diff of
snapshot.json then shows which cases moved.
"""

import functools
import json
from pathlib import Path

import numpy as np

import gradcheck
import hard_cases
import known_cases
import verdict_set
from dialects import NAMES, dialect
from random_programs import random_program

FILE = Path(__file__).with_suffix(".json")


def hard(framework, name):
    np.random.seed(0)  # one case draws from this stream
    right, wrong, x = hard_cases.CASES[name](dialect(framework))
    return [gradcheck.check(fn, x, framework=framework) for fn in (right, wrong)]


def labelled(dtype, number):
    function = verdict_set.functions_in("tensorflow")[number]
    x, variants = verdict_set.variants(function, dtype, number)
    options = {"seed": number, "framework": "tensorflow"}
    return [gradcheck.check(variants[name], x, **options) for name in ("right", "scale")]


def known(fn, args, options):
    return [gradcheck.check(fn, [np.asarray(arg) for arg in args], **options)]


def drawn(variant, number):
    program = random_program(1, number, variant)
    return [gradcheck.check(lambda x: program(x), program.x, seed=number)]


CASES = {
    **{
        f"hard/{framework}/{name}": functools.partial(hard, framework, name)
        for framework in NAMES
        for name in hard_cases.CASES
    },
    **{
        f"labelled/{dtype}/{function.name}": functools.partial(labelled, dtype, number)
        for dtype in ("float32", "float64")
        for number, function in enumerate(verdict_set.functions_in("tensorflow"))
    },
    **{
        f"known/{name}": functools.partial(known, *case)
        for name, case in (known_cases.CORRECT | known_cases.WRONG | known_cases.KINKS).items()
    },
    **{
        f"random/{variant}/{number}": functools.partial(drawn, variant, number)
        for variant in ("plain", "16-bit", "saturated")
        for number in range(8)
    },
}


def measure(name):
    """The verdict of each check of a case, and its resolution if it passes."""
    return [
        [str(result.verdict), float(f"{result.resolution:.3g}") if result else None]
        for result in CASES[name]()
    ]


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(measure(name))}" for name in CASES]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
