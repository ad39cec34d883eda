"""A program is plain data, and one loop runs it."""

import weakref

import numpy as np

from gradcheck.program.interpreter import Interpreter
from gradcheck.program.program import Kind, Op, flatten, with_opaque_groups

SINE, COSINE = Op("sin", (0,), (1,)), Op("cos", (1,), (2,))
OPS = [SINE, COSINE, Op("exp", (2,), (3,)), Op("log", (0,), (4,))]


def in_numpy(op, inputs):
    return [getattr(np, op.name)(*inputs)]


def test_only_what_leads_to_a_result_runs():
    found = Interpreter(OPS, [3]).run(lambda _: np.array([-1.0]), in_numpy)  # log would warn
    assert list(found) == [3] and found[3] == np.exp(np.cos(np.sin(-1.0)))
    assert Interpreter(OPS, [3], known=[1]).needs == {1}


def test_a_value_is_dropped_after_its_last_use():
    made, alive = [], []

    def apply(op, inputs):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref((outputs := in_numpy(op, inputs))[0]))
        return outputs

    Interpreter(OPS, [3]).run(lambda _: np.ones(2), apply)
    assert alive == [0, 1, 1]


def test_an_opaque_group_runs_as_one_op():
    group = Op("both", (0,), (2,), Kind.CUSTOM_GRADIENT, body=(SINE, COSINE))
    assert [op.name for op in flatten([group])] == ["sin", "cos"]
    assert [op.name for op in flatten(with_opaque_groups([group], [group]))] == ["both"]
