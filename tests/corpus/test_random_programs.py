"""The hardest of the benchmark's random programs."""

import pytest

from costs import cost, guards, within
from gradcheck import blame, check
from planted import scaled
from random_programs import random_program


@pytest.mark.long
@guards("measuring columns again")
def test_rounding_that_a_layer_norm_magnifies_is_no_fault_and_is_not_checked_entry_by_entry():
    program = random_program(5000, 6)  # it normalises rows that are nearly constant
    result = check(lambda x: program(x), program.x, seed=6, exhaustive=True)  # no probe first
    assert result and within(cost(result), 5000)
    assert check(lambda x: program(scaled(lambda x: x + 0, 1.01)(x)), program.x, wrt=[0]).findings


def test_a_graph_that_rounds_otherwise_than_its_recording():
    program = random_program(6000, 972)  # it attends over nearly equal rows in a `tf.function`
    assert check(lambda x: program(x), program.x, seed=972)
    assert check(lambda x: program(scaled(lambda x: x + 0, 1.01)(x)), program.x, wrt=[0]).findings


def test_blame_finds_a_clip_that_the_check_only_just_reached():
    program = random_program(5000, 687)
    (culprit,) = blame(lambda x: program(x), program.x, seed=687).culprits
    assert (culprit.name, culprit.cause) == ("planted", "upstream")


@pytest.mark.parametrize("variant", ["16-bit", "saturated"])
@pytest.mark.parametrize("number", range(4))
@pytest.mark.one_in(2)
def test_variants(variant, number):
    program = random_program(1, number, variant)
    result = blame(lambda x: program(x), program.x, seed=number)
    assert result.verdict == ("fail" if program.fault else "pass")
    assert [culprit.name for culprit in result.culprits] == (["planted"] if program.fault else [])
