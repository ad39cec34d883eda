"""The code is as docs/architecture.md describes it."""

import ast
import collections
import dataclasses
import inspect
import re
import typing

import numpy as np
import pytest
import tensorflow as tf

import gradcheck
from commands import ROOT
from gradcheck.counting import Stage
from gradcheck.judge.outcome import Outcome
from gradcheck.pipeline import derivative
from planted import scaled

PAGE = (ROOT / "docs/architecture.md").read_text()
CORE = ["numerics", "program", "frameworks", "judge", "calls", "twin", "explain", "pipeline"]
STAGES = re.findall(r"^\| `(\w+)` \| `(\w+/\w+)\.py`.* \| `(\w+)`s? \|", PAGE, re.MULTILINE)


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_page_shows_the_pipeline_as_it_is():
    assert block("py") == inspect.getsource(derivative.judge_derivative)


def test_each_stage_lies_where_the_page_says_and_gives_a_frozen_value():
    assert len(STAGES) == 10
    for name, module, gives in STAGES:
        stage = getattr(derivative, name)
        returned = typing.get_type_hints(stage)["return"]
        value = (typing.get_args(returned) or [returned])[0]
        assert (stage.__module__, value.__name__) == (
            f"gradcheck.{module.replace('/', '.')}",
            gives,
        )
        assert value.__dataclass_params__.frozen, gives
    with pytest.raises(dataclasses.FrozenInstanceError):
        Outcome(None).zero = True


def test_the_table_lists_every_run():
    example, right, wrong = {}, collections.Counter(), collections.Counter()
    exec(block("python"), example)
    for stage, *counts in re.findall(r"^\| `(\w+)` \| (\d+) \| (\d+) \|", PAGE, re.MULTILINE):
        right[stage] += int(counts[0])
        wrong[stage] += int(counts[1])
    assert list(right) == list(Stage)
    assert example["right"].verdict == "pass" and example["right"].runs == +right
    # How far a sweep looks for hidden rounding depends on the last bits of the machine's tanh.
    assert example["wrong"].culprits and example["wrong"].runs == pytest.approx(+wrong, rel=0.1)


@pytest.mark.parametrize(
    "fn, options",
    [
        (scaled(tf.sin, 1.02), {"order": 2}),
        (scaled(tf.sin, 1.0003), {}),  # a suggested `rtol` is tried
        (lambda x: x + tf.stop_gradient(tf.round(x) - x), {}),  # so is a suggested `intended`
        (lambda x: tf.random.stateless_gamma([3], [1, 2], x, dtype=x.dtype), {}),  # it is cut out
        (lambda x: 0 * scaled(tf.sin, 1.02)(x) + x, {}),  # a rule that met only zeros
        (scaled(tf.sin, 1.02), {"reference": tf.sin}),
    ],
    ids=["second_order", "inexact", "surrogate", "sampler", "idle_rule", "reference"],
)
def test_neither_a_check_nor_the_pipeline_runs_inside_itself(fn, options, monkeypatch):
    stacks, record = [], derivative.record

    def listening(*args):
        stacks.append(collections.Counter(frame.function for frame in inspect.stack(0)))
        return record(*args)

    monkeypatch.setattr(derivative, "record", listening)
    gradcheck.blame(fn, np.array([0.3, 1.2, 2.4]), **options)
    assert len(stacks) > 1
    assert {(stack["_checked"], stack["judge_derivative"]) for stack in stacks} == {(1, 1)}


@pytest.mark.parametrize("package", CORE)
def test_each_core_module_and_class_says_what_it_is_for(package):
    silent = [
        f"{path.name} {getattr(node, 'name', '')}"
        for path in (ROOT / "gradcheck" / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert (ROOT / "gradcheck" / package).is_dir() and silent == []
