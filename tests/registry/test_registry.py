"""Declarations and their cases, in this process."""

import json
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import gradcheck
from commands import gradcheck_command
from dialects import NAMES, dialect
from gradcheck import KnownFault, Tolerance, UsageError, array
from gradcheck.registry.cases import cases_of, may_be_skipped, run_case
from gradcheck.results.result import amended
from gradcheck.settings import Settings, read_settings
from planted import scaled

VECTOR = [array("n")]


def declare(fn, **options):
    module = {"gradcheck": gradcheck, "fn": fn, "options": options}
    exec("assert gradcheck.register(fn, **options) is fn", module)
    (op,) = module["__gradcheck_ops__"].values()
    return cases_of(op, Settings(examples=6))


def verdicts(fn, **options):
    cases = declare(fn, **{"dtypes": ["float64"], "backends": ["eager"], **options})
    return {case.check: run_case(case).verdict for case in cases}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (-1, "fail")])
def test_an_op_for_16_bits_alone_gets_a_gradient_case(name, dtype, factor, verdict):
    xp = dialect(name)
    options = {"inputs": [array((2, 4))], "dtypes": [dtype], "framework": name}
    found = verdicts(xp.scaled(xp.sin, factor), **options)
    assert found["gradient"] == found["contexts"] == verdict and found["precision"] == "pass"


@pytest.mark.parametrize("wide, is_skipped", [([], False), (["float32"], True)])
def test_a_16_bit_case_with_no_verdict_is_skipped_only_beside_a_wider_one(wide, is_skipped):
    cases = declare(tf.sin, inputs=VECTOR, dtypes=["bfloat16", *wide])
    case = next(case for case in cases if (case.check, case.dtype) == ("gradient", "bfloat16"))
    noise = amended(run_case(case), verdict="inconclusive", reason_code="noise")
    assert may_be_skipped(case, noise, cases) == is_skipped


@pytest.mark.parametrize(
    "versions, is_known",
    [
        ("TensorFlow 2.1", True),
        ("tensorflow>=2.18", True),
        ("tensorflow<2.18", False),
        ("tensorflow>=2,<99; keras<3", False),
        ("not-installed<1", False),
    ],
)
def test_a_known_fault_may_be_limited_to_versions(versions, is_known):
    fault = KnownFault("it is halved", versions=versions, args=[np.ones(2)])
    cases = declare(tf.sin, inputs=VECTOR, known_faults=[fault])
    assert any(case.known_fault for case in cases) == is_known
    with pytest.raises(UsageError, match="write requirements"):
        KnownFault("it is halved", versions="<2.20")


def test_the_default_matrix():
    assert [case.id for case in declare(tf.sin, inputs=VECTOR)] == [
        "sin[gradient-float32-eager]",
        "sin[gradient-float32-function]",
        "sin[gradient-float64-eager]",
        "sin[gradient-float64-function]",
        "sin[determinism-float32-eager]",
        "sin[contexts-float64-eager]",
        "sin[search-float64-eager]",
    ]


def test_each_extra_is_one_option():
    options = {"order": 2, "modes": ["reverse", "forward"], "dtypes": ["bfloat16", tf.float64]}
    found = verdicts(tf.sin, inputs=VECTOR, backends=["xla"], examples=0, **options)
    assert found == dict.fromkeys(
        ["gradient", "forward", "second_order", "precision", "determinism"], "pass"
    )


@pytest.mark.parametrize("known", [[], [KnownFault("a NaN slope", check="gradient")]])
def test_a_known_nan_in_float32_is_not_reported_again_in_16_bits(known):
    def dead_branch(x):
        return tf.where(x * x >= 0, x, tf.math.log(0 * x))

    cases = declare(dead_branch, inputs=VECTOR, dtypes=["float32", "float16"], known_faults=known)
    result = run_case(next(case for case in cases if case.check == "precision"))
    assert (result.verdict, result.reason_code) == (
        ("inconclusive", "unsupported") if known else ("fail", None)
    )


@pytest.mark.parametrize(
    "inputs",
    [VECTOR, [np.array([0.5, 2.0])], st.tuples(arrays(np.float64, 2, elements=st.floats(-3, 3)))],
    ids=["spec", "example", "strategy"],
)
def test_each_kind_of_input_is_cast_and_judged(inputs):
    (case, *_) = declare(tf.sin, inputs=inputs)
    assert run_case(case).args[0].dtype == np.float32
    assert set(verdicts(tf.sin, inputs=inputs).values()) == {"pass"}
    assert verdicts(scaled(tf.sin, 1.001), inputs=inputs)["gradient"] == "fail"


def test_a_layer_factory_gets_the_dtype_and_repeatable_weights():
    cases = declare(lambda dtype: keras.layers.Dense(2, "tanh", dtype=dtype), inputs=[array("b n")])
    first, second = run_case(cases[2]), run_case(cases[2])
    assert first.resolution < 1e-6 and len(first.right) == 3 and first.error == second.error


def test_an_op_that_refuses_16_bits_is_unsupported():
    (case, *_) = declare(lambda x: tf.complex(x, x), inputs=VECTOR, dtypes="float16")
    assert run_case(case).reason_code == "unsupported"


def test_no_gradient():
    def frozen_target(x, target):
        return x * tf.stop_gradient(target)

    assert verdicts(frozen_target, inputs=VECTOR * 2)["gradient"] == "fail"
    assert set(
        verdicts(frozen_target, inputs=VECTOR * 2, no_gradient={"target": "a label"}).values()
    ) == {"pass"}
    assert verdicts(tf.multiply, inputs=VECTOR * 2, no_gradient=["y"])["no_gradient"] == "fail"


def test_a_reference():
    def straight_through(x):
        return x + tf.stop_gradient(tf.round(x) - x)

    options = {"inputs": VECTOR, "reference": tf.identity}
    assert set(verdicts(straight_through, compare_values=False, **options).values()) == {"pass"}
    assert "fail" in verdicts(straight_through, **options).values()


@pytest.mark.parametrize("factor", [1, 1.001])
def test_a_tolerance_knows_whether_it_is_needed(factor):
    (case, *_) = declare(
        scaled(tf.sin, factor), inputs=VECTOR, tolerance=Tolerance("fast sine", rtol=2e-3)
    )
    result = run_case(case)
    assert result and result.details["tolerance_needed"] == (factor != 1)


def test_a_known_fault_covers_only_its_cases():
    fault = KnownFault("at zero", check="search", args=[np.zeros(1)])
    covered = [
        case.id for case in declare(tf.sin, inputs=VECTOR, known_faults=[fault]) if case.known_fault
    ]
    assert covered == ["sin[search-float64-eager]", "sin[gradient-float64-eager-known1]"]


def test_a_first_order_fault_covers_the_second_order_case_that_stops_at_it():
    fault = KnownFault("no tangent", check="forward")
    for modes, expected in ((["reverse"], set()), (["forward"], {"forward", "second_order"})):
        cases = declare(tf.sin, inputs=VECTOR, order=2, modes=modes, known_faults=[fault])
        assert {case.check for case in cases if case.known_fault} == expected


def test_a_screened_search_still_finds_a_fault_in_one_entry_at_zero():
    def cube(x):
        return tf.concat([x[:5] ** 3, tf.math.xlogy(x[5:6], 1 + x[6:] ** 2)], 0)

    cases = declare(cube, inputs=[array(7)], order=2, dtypes="float64", backends="eager")
    verdicts = {case.check: run_case(case).verdict for case in cases if "second" in case.check}
    assert verdicts == {"second_order": "pass", "search_second_order": "fail"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": VECTOR * 2}, "inputs do not fit"),
        ({"dtypes": ["int32"]}, "dtypes='int32'"),
        ({"tolerance": 1e-3}, "needs a reason"),
        ({"tolerance": {"rtol": 1e-3}}, "needs a reason"),
        ({"known_faults": [""]}, "needs a reason"),
        ({"no_gradient": ["y"]}, "no_gradient names 'y'"),
    ],
)
def test_bad_declarations_say_where_they_are(options, message):
    with pytest.raises(UsageError, match=f"^<string>:1: .*{message}"):
        declare(lambda x: x, **{"inputs": VECTOR, **options})


def test_settings_come_from_the_nearest_pyproject(tmp_path):
    file = tmp_path / "pyproject.toml"
    file.write_text('[tool.gradcheck]\ndtypes = ["float64"]\nseed = 3\n', encoding="utf-8-sig")
    assert read_settings(tmp_path / "deeper") == Settings(dtypes=("float64",), seed=3)
    for text in ("sede = 3", "seed = -1", "order = 0", "backends = ['tpu']", "seed ="):
        file.write_text(f"[tool.gradcheck]\n{text}\n")
        with pytest.raises(UsageError, match="pyproject.toml"):
            read_settings(tmp_path)


def test_a_registered_op_is_not_skipped_for_its_own_python(tmp_path):
    """The traced case of an op that uses len(x) is judged, and a backend that an op lists has to
    run.
    """
    source = """
        import numpy as np
        import tensorflow as tf

        import gradcheck

        options = {"dtypes": ["float64"], "backends": ["eager", "function"]}
        register = gradcheck.register(inputs=[np.array([0.5, 2.0])], **options)


        @register
        def right(x):
            return tf.sin(x) / len(x)


        @register
        def wrong(x):
            return tf.sin(x if tf.executing_eagerly() else tf.stop_gradient(x)) / len(x)


        @register
        def untraceable(x):
            return tf.sin(x) / x.numpy().size
    """
    (tmp_path / "ops.py").write_text(textwrap.dedent(source))
    done = gradcheck_command("run", "ops.py", "--report", "out", cwd=tmp_path)
    results = json.loads((tmp_path / "out/report.json").read_text())["results"]
    traced = {
        r["op"]: r["test_outcome"] for r in results if "function" in r["id"].rpartition("[")[2]
    }
    assert traced == {"right": "passed", "wrong": "failed", "untraceable": "failed"}
    assert done.returncode == 1
