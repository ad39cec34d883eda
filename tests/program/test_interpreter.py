"""A program is plain data, and one loop runs it."""

import weakref

import numpy as np

from gradcheck.program.interpreter import Interpreter
from gradcheck.program.ordering import as_late_as_possible, as_soon_as_possible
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


def test_a_result_is_handed_over_before_later_ops_run():
    ran = []

    def apply(op, inputs):
        ran.append(op.name)
        return in_numpy(op, inputs)

    stream = Interpreter(OPS, [3, 1]).stream(lambda _: np.ones(1), apply)
    assert next(stream)[0] == 1 and ran == ["sin"]


def test_a_transient_value_is_asked_for_at_each_use():
    asked = []

    def given(value):
        asked.append(value)
        return np.ones(1)

    Interpreter(OPS, [3, 4]).run(given, in_numpy)
    Interpreter(OPS, [3, 4], transient=[0]).run(given, in_numpy)
    assert asked == [0, 0, 0]


def test_casts_move_next_to_the_ops_that_they_serve():
    casts = [Op("cast", (0,), (2,)), Op("cast", (1,), (3,))]
    first, second = Op("dot", (2,), (4,)), Op("dot", (3, 4), (5,))
    late = as_late_as_possible([*casts, first, second], casts.__contains__)
    assert late == [casts[0], first, casts[1], second]
    back = [Op("cast", (4,), (6,)), Op("cast", (5,), (7,))]
    soon = as_soon_as_possible([first, second, *back], back.__contains__)
    assert soon == [first, back[0], second, back[1]]
