"""A JAX call keeps its weak types, sharding and values, and the user's objects and arrays."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradcheck
from commands import python
from inputs import normal


def array(*shape, seed=0, dtype="float32"):
    return jnp.asarray(normal(*shape, seed=seed), dtype)


def with_forward_rule(kind, offset):
    def log_mean_exp(x):
        return jax.nn.logsumexp(x) - jnp.log(x.size)

    def value(x):
        return jnp.log(jnp.exp(x).mean()) + offset

    if kind == "jvp":
        fn = jax.custom_jvp(log_mean_exp)
        fn.defjvp(lambda x, dx: (value(*x), jax.nn.softmax(*x) @ dx[0]))
        return fn
    fn = jax.custom_vjp(log_mean_exp)
    fn.defvjp(lambda x: (value(x), x), lambda x, dy: (dy * jax.nn.softmax(x),))
    return fn


@pytest.mark.parametrize(
    "kind, options",
    [("vjp", {}), ("vjp", {"backend": "jit"}), ("jvp", {}), ("jvp", {"modes": ["forward"]})],
)
@pytest.mark.parametrize("dtype, offset", [("float32", 2e-3), ("bfloat16", 0.5)])
def test_a_rule_that_changes_the_value(kind, options, dtype, offset):
    x = array(5, dtype=dtype)
    assert gradcheck.check(with_forward_rule(kind, 0), x, **options)
    (finding,) = gradcheck.check(with_forward_rule(kind, offset), x, **options).findings
    assert finding.cause == "value"
    assert finding.analytic - finding.numeric == pytest.approx(offset, rel=0.05)


def test_blame_names_the_rule_that_changes_the_value():
    right, wrong = with_forward_rule("jvp", 0), with_forward_rule("vjp", 0.3)
    result = gradcheck.blame(lambda x: jnp.sin(wrong(x)) * right(x), array(5))
    assert [(c.kind, c.cause) for c in result.culprits] == [("custom_gradient", "value")]


@pytest.mark.parametrize("shape", [(), (5,)])
@pytest.mark.parametrize("backend", ["eager", "jit"])
def test_a_weak_type_stays_weak(shape, backend):
    def smooth(decay, rows):
        return jax.lax.scan(lambda carry, row: (carry * decay + row, None), rows[0], rows)[0]

    args = jnp.full(shape, 0.5), array(4, 5, dtype="bfloat16")
    result = gradcheck.check(smooth, args, backend=backend)
    assert result.right == ["decay", "rows"] and result.rounding is not None


@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
def test_arguments_keep_their_sharding(axis_type, tmp_path, with_extras, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    source = f"""
        import jax, jax.numpy as jnp, numpy as np, gradcheck
        from jax.sharding import AxisType, PartitionSpec as P

        steeper = jax.custom_vjp(lambda x: x)
        steeper.defvjp(lambda x: (x, None), lambda _, dy: (1.02 * dy,))

        def total(x):
            return jax.lax.psum(jnp.sin(x).sum(), "d")

        with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.{axis_type},))):
            rng = np.random.default_rng(0)
            x = jax.device_put(rng.normal(size=(4, 3)).astype("f4"), P("d"))
            w = jax.device_put(rng.normal(size=(3, 6)).astype("f4"), P())
            total = jax.jit(jax.shard_map(total, in_specs=P("d"), out_specs=P()))
            layer = jax.jit(lambda x, w: jax.nn.softmax(jnp.tanh(x @ w)))
            for fn, args in ((total, (x,)), (layer, (x, w))):
                for result in (
                    gradcheck.check(fn, args),
                    gradcheck.check(lambda x, *rest: fn(steeper(x), *rest), args),
                ):
                    print(result.verdict, result.rounding is not None)
    """
    on_a_cpu = "import os; os.environ['JAX_PLATFORMS'] = 'cpu'"  # which alone can be split in two
    ran = python("-c", on_a_cpu + textwrap.dedent(source), cwd=tmp_path)
    assert ran.stdout.split() == ["pass", "True", "fail", "True"] * 2, ran.stderr


class Keys:
    key = jax.random.key(0)

    def next(self):
        self.key, drawn = jax.random.split(self.key)
        return drawn


def test_no_tracer_is_left_in_the_users_objects():
    keys, key, latest, log = Keys(), jax.random.key(1), {}, []

    def noisy(x):
        nonlocal key
        key, own = jax.random.split(key)
        latest["hidden"] = x * jax.random.normal(keys.next(), x.shape)
        log.append(x.shape)
        return jnp.sin(latest["hidden"]) * jax.random.normal(own, x.shape)

    assert gradcheck.check(noisy, array(5))
    assert keys.key == jax.random.key(0) and key == jax.random.key(1) and len(log) > 1
    assert not any(isinstance(value, jax.core.Tracer) for value in latest.values())


@pytest.mark.parametrize("is_passed", [False, True])
def test_a_mutable_array_is_put_back(is_passed):
    mean = jax.new_ref(jnp.zeros(5))

    def centre(x, mean=mean):
        scale = 1 + mean[...]
        mean[...] = 0.9 * mean[...] + 0.1 * jax.lax.stop_gradient(x.mean(0))
        return scale * (x - x.mean(0))

    x = array(4, 5)
    assert gradcheck.check(centre, (x, mean) if is_passed else x)
    assert not np.asarray(mean[...]).any()


@pytest.mark.parametrize("wrt", [None, [0]])
def test_what_is_donated_is_not_deleted(wrt):
    step = jax.jit(
        lambda x, y, position, key, seen: (
            x * y,
            y + 1,
            position + 1,
            jax.random.split(key)[0],
            seen + 1,
        ),
        donate_argnums=range(5),
    )
    args, seen = (array(5), array(5, seed=1), jnp.arange(5), jax.random.key(0)), jnp.arange(3)
    assert gradcheck.check(lambda *args: step(*args, seen), args, wrt=wrt)
    assert not any(each.is_deleted() for each in (*args, seen))


def test_one_array_in_two_places_is_two_inputs():
    x = array(3)
    assert gradcheck.check(lambda a, b: a * jnp.sin(b), (x, x)).right == ["a", "b"]
