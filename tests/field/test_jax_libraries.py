"""The modules of flax and equinox: called directly, captured or passed as an argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradcheck
from gradcheck.adapters.jax import private
from inputs import normal

REASON = "`make field` installs it"
eqx = pytest.importorskip("equinox", reason=REASON)
linen = pytest.importorskip("flax.linen", reason=REASON)
nnx = pytest.importorskip("flax.nnx", reason=REASON)

KEY = jax.random.key(0)


def array(*shape, seed=0, dtype="float32"):
    return jnp.asarray(normal(*shape, seed=seed), dtype)


def projection(factor):
    """Its gradient to the weight alone is off by the factor."""

    @jax.custom_vjp
    def project(x, w):
        return x @ w

    def backward(saved, dy):
        x, w = saved
        return dy @ w.T, factor * jnp.einsum("...i,...o->io", x, dy)

    project.defvjp(lambda x, w: (x @ w, (x, w)), backward)
    return project


def in_nnx(project, dtype="float32"):
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(
                2, 8, decode=False, param_dtype=dtype, rngs=rngs
            )
            self.norm = nnx.BatchNorm(8, param_dtype=dtype, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)
            self.w = nnx.Param(array(8, 3, seed=1, dtype=dtype))

        def __call__(self, x):
            hidden = self.dropout(self.norm(x + self.attention(x))).astype(dtype)
            self.sow(nnx.Intermediate, "hidden", hidden)
            return project(nnx.gelu(hidden), self.w[...])

    return Block(nnx.Rngs(0))


def in_linen(project, dtype="float32"):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            hidden = x + linen.MultiHeadDotProductAttention(2, param_dtype=dtype)(x)
            hidden = linen.BatchNorm(use_running_average=False, param_dtype=dtype)(hidden)
            hidden = linen.Dropout(0.1, deterministic=False)(hidden).astype(dtype)
            w = self.param("w", linen.initializers.normal(1.0), (8, 3), dtype)
            return project(linen.gelu(hidden), w)

    variables = Block().init(KEY, array(2, 4, 8, dtype=dtype))
    return Block().bind(variables, rngs={"dropout": KEY}, mutable=["batch_stats"])


def in_equinox(project, dtype="float32"):
    class Block(eqx.Module):
        parts: tuple
        w: jax.Array

        def __call__(self, x):
            attention, mlp = self.parts
            hidden = jax.vmap(lambda rows: jax.vmap(mlp)(attention(rows, rows, rows)))(x)
            return project(x + hidden, self.w)

    attention = eqx.nn.MultiheadAttention(2, 8, dtype=dtype, key=KEY)
    mlp = eqx.nn.MLP(8, 8, 16, 1, jax.nn.gelu, dtype=dtype, key=KEY)
    return Block((attention, mlp), array(8, 3, seed=1, dtype=dtype))


LIBRARIES = pytest.mark.parametrize("make", [in_nnx, in_linen, in_equinox])


def numbers_in(model):
    tree = model.variables if isinstance(model, linen.Module) else model
    return [(path, id(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@LIBRARIES
def test_a_right_model_passes_and_a_wrong_weight_is_blamed(make, dtype):
    model, x = make(projection(1.0), dtype), array(2, 4, 8, dtype=dtype)
    before, result = numbers_in(model), gradcheck.assert_gradients(model, x)
    assert {"x", "w"} <= set(result.right) and len(result.right) > 8
    assert result.rounding is not None and numbers_in(model) == before
    result = gradcheck.blame(make(projection(1.02), dtype), x)
    assert [(finding.input, finding.kind) for finding in result.findings] == [("w", "weight")]
    assert [(culprit.name, culprit.cause) for culprit in result.culprits] == [("project", "scale")]


def small(library, factor):
    project, w = projection(factor), array(3, 3, seed=1)

    class InNnx(nnx.Module):
        def __init__(self):
            self.w, self.unused = nnx.Param(w), nnx.Param(w + 1)

        def __call__(self, x):
            return jnp.tanh(project(x, self.w[...]))

    class InLinen(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jnp.tanh(project(x, self.param("w", lambda _: w)))

    class InEquinox(eqx.Module):
        w: jax.Array
        unused: jax.Array

        def __call__(self, x):
            return jnp.tanh(project(x, self.w))

    if library == "linen":
        return InLinen().bind({"params": {"w": w, "unused": w + 1}})
    return InNnx() if library == "nnx" else InEquinox(w, w + 1)


def captured_by_a_loop(model, x):
    def body(hidden, _):
        return model(hidden), None

    return lambda x: jax.lax.scan(body, x, length=2)[0], (x,)


WAYS = {
    "captured": lambda model, x: (lambda x: model(x).sum(), (x,)),
    "passed": lambda model, x: (lambda model, x: model(x), (model, x)),
    "numpy": lambda model, x: (model, (np.asarray(x),)),
    "method": lambda model, x: (model.__call__, (x,)),
    "jitted": lambda model, x: (jax.jit(lambda x: model(x)), (x,)),
    "loop": captured_by_a_loop,
}


@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1 / 8, "fail")])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("library", ["nnx", "linen", "equinox"])
def test_the_weights_are_checked_however_the_module_is_reached(library, way, factor, verdict):
    if (library, way) == ("linen", "loop"):
        pytest.skip("linen has a scan of its own")
    fn, args = WAYS[way](small(library, factor), array(4, 3))
    expected = fn(*args)
    result = gradcheck.check(fn, args)
    assert result.verdict == verdict and not any("unused" in name for name in result.right)
    np.testing.assert_array_equal(fn(*args), expected)


@pytest.mark.parametrize("factor, verdict", [(1, "pass"), (1.02, "fail")])
@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_under_the_librarys_own_jit_with_donation(library, factor, verdict):
    model, x = small(library, factor), array(4, 3)
    if library == "nnx":
        step = nnx.jit(lambda model, x: model(x), donate_argnums=(0, 1))
    else:
        step = eqx.filter_jit(lambda model, x: model(x), donate="all")
    assert gradcheck.check(lambda x: step(model, x), x).verdict == verdict
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((model, x)))


def test_the_state_of_an_nnx_model_is_put_back_by_every_check():
    norm, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), array(6, 3) + 2
    for check in (gradcheck.check_backends, gradcheck.check_determinism, gradcheck.check_precision):
        assert check(norm, x)
    assert gradcheck.check_backends(norm, x).right == ["x", "bias", "scale"]
    assert gradcheck.check(norm, x, backend="jit", order=2, modes=["reverse", "forward"])
    assert not np.asarray(norm.mean[...]).any()
    norm(x)
    assert np.asarray(norm.mean[...]).all()


def test_wrt_takes_modules_variables_and_prefixes():
    model, x = in_nnx(projection(1.02)), array(2, 4, 8)
    assert gradcheck.check(model, x, wrt=[model.norm]).right == ["norm.bias", "norm.scale"]
    assert gradcheck.check(model, x, wrt=["norm", model.attention.out.kernel])
    assert gradcheck.check(model, x, wrt=[model.w]).verdict == "fail"
    model = in_equinox(projection(1.02))
    assert len(gradcheck.check(model, x, wrt=[model.parts[1]]).right) == 4
    assert gradcheck.check(model, x, wrt=[model.w]).verdict == "fail"


def test_the_functional_forms():
    bound, x = in_linen(projection(1.0)), array(2, 4, 8)
    model, variables = bound.unbind()
    options = {"rngs": {"dropout": KEY}, "mutable": ["batch_stats"]}
    result = gradcheck.check(
        model.apply, (variables, x), kwargs=options, wrt=["variables['params']"]
    )
    assert "variables['params']['w']" in result.raise_for_verdict().right
    definition, state = nnx.split(small("nnx", 1.02))
    result = gradcheck.check(lambda state, x: nnx.merge(definition, state)(x), (state, array(4, 3)))
    assert [finding.input for finding in result.findings] == ["state['w']"]


def test_an_equinox_model_with_state():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    batched = jax.vmap(norm, (0, None), (0, None), "batch")
    result = gradcheck.check(lambda x: batched(x, state)[0], array(6, 3))
    assert result.raise_for_verdict().right == ["x", "weight", "bias"]


def test_a_script_for_a_module_is_refused_with_advice():
    with pytest.raises(gradcheck.UsageError, match="names the faulty rule"):
        gradcheck.check(small("equinox", 2), array(4, 3)).script()


def test_the_private_api_of_nnx_lets_a_variable_change_inside_a_trace():
    count = nnx.Variable(jnp.zeros(()))

    def counting(x):
        count.set_value(x)
        return x

    with pytest.raises(Exception, match="trace level"):
        jax.make_jaxpr(counting)(1.0)
    with private.nnx_at_any_trace_level():
        jax.make_jaxpr(counting)(1.0)
    private.set_nnx_value(count, jnp.ones(()))
    assert count[...] == 1
