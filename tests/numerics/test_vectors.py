"""Vectors that are made tensor by tensor, and arithmetic that goes piece by piece."""

import numpy as np
import pytest

from gradcheck.numerics import compare as comparing
from gradcheck.numerics import layout, vectors
from gradcheck.numerics.layout import Layout
from gradcheck.numerics.sampling import signed_weights, weights_by_value
from gradcheck.numerics.scales import Scales
from gradcheck.numerics.vectors import Vector, side_by_side
from inputs import normal

ARRAYS = [normal(3, 5), normal(70000, seed=1), normal(2, seed=2) * 1j]
LAYOUT = Layout((f"x{k}", array.shape, array.dtype) for k, array in enumerate(ARRAYS))


def test_a_random_part_is_the_same_each_time_that_it_is_made(monkeypatch):
    monkeypatch.setattr(vectors, "LARGEST_KEPT", 0)
    scales, rng = Scales(Vector.of_arrays(LAYOUT, ARRAYS)), np.random.default_rng(0)
    first, second = scales.random(rng), scales.random(rng)
    plain = np.random.default_rng(0)
    for block in LAYOUT.blocks:
        assert first[block] is not first[block]
        expected = scales.units(block) * signed_weights(plain, block.size)
        np.testing.assert_array_equal(first[block], expected)
        assert not np.array_equal(second[block], expected)


def test_a_sum_makes_only_the_parts_that_are_read():
    made = []

    def make(block):
        made.append(block.name)
        return np.ones(block.size)

    total = Vector(LAYOUT, LAYOUT.blocks[:2], make) * 2.0 - Vector.one_hot(LAYOUT, 3)
    assert total[LAYOUT.blocks[0]].tolist() == [2, 2, 2, 1] + [2] * 11
    assert not total[LAYOUT.blocks[2]].any() and made == ["x0"]


def test_two_gradients_are_paired_whatever_their_orders():
    one, other = (Vector.of_arrays(LAYOUT, ARRAYS) * factor for factor in (1.0, 2.0))
    pairs = list(side_by_side(one.parts(), other.parts(LAYOUT.blocks[::-1])))
    assert [block for block, *_ in pairs] == LAYOUT.blocks
    assert all(np.array_equal(2 * a, b) for _, a, b in pairs)


def test_equal_values_get_equal_weights_in_any_type():
    narrow = np.float32([0.0, 1.5, -0.0, 2.0, 1.5])
    weights = weights_by_value(narrow, salt=0x9E3779B97F4A7C15)
    assert weights[0] == weights[2] and weights[1] == weights[4] != weights[3]
    assert weights_by_value(np.array([1.5]), salt=0x9E3779B97F4A7C15) == weights[1]


@pytest.mark.parametrize("wrong", [[], [7, 900]])
def test_a_comparison_in_pieces_equals_one_of_the_whole(wrong, monkeypatch):
    expected = normal(40, 25)
    actual = expected * (1 + 1e-6 * normal(40, 25, seed=1))
    actual.flat[wrong] *= 1.5
    whole = comparing.compare(actual, expected, 1e-5, 1e-9 * abs(expected[0]), share=1e-4)
    for module in (layout, comparing):
        monkeypatch.setattr(module, "CHUNK", 64)
    pieces = comparing.compare(actual, expected, 1e-5, 1e-9 * abs(expected[0]), share=1e-4)
    assert np.flatnonzero(pieces.wrong).tolist() == wrong
    assert vars(pieces) | {"wrong": None} == vars(whole) | {"wrong": None}
