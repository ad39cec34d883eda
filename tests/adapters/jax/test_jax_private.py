"""What gradcheck reads from JAX's equations and closures is still there."""

import jax
import jax.numpy as jnp

from gradcheck.adapters.jax import private


@jax.custom_vjp
def double(x):
    return 2 * x


def double_backward(_, dy):
    return (2 * dy,)


double.defvjp(lambda x: (2 * x, None), double_backward)


def halve(x):
    return x / 2, lambda dy: (dy / 2,)


def equation_of(fn):
    return jax.make_jaxpr(fn)(1.0).eqns[-1]


def test_calls_are_opened():
    for wrap in (jax.jit, jax.checkpoint):
        inner = private.called_by(equation_of(wrap(lambda x: jax.lax.sin(x))))
        assert inner.eqns[0].primitive.name == "sin"


def test_an_equation_runs_again_and_knows_its_place():
    def scoped(x):
        with jax.named_scope("here"):
            return jax.lax.integer_pow(x, 3)

    equation = equation_of(scoped)
    assert private.bind(equation.primitive, equation.params, jnp.array(2.0)) == [8]
    assert (__file__, scoped.__code__.co_firstlineno + 2) in [
        frame[:2] for frame in private.frames_of(equation)
    ]
    assert private.scopes_of(equation) == "here"


def test_a_custom_rule_is_known_by_its_name_and_line():
    name, source, rule = private.custom_rule_of(equation := equation_of(double))
    assert (name, source) == private.signature_of_custom(double)
    assert rule == f"{__file__}:{double_backward.__code__.co_firstlineno}"
    assert private.body_of(equation, [])[0].eqns[0].primitive.name == "mul"


def test_the_function_behind_a_custom_gradient_is_found():
    made = jax.custom_gradient(halve)
    assert private.custom_gradient_body(made) is halve
    assert private.custom_rule_of(equation_of(made))[0] == "halve"


def test_a_transformation_shows_its_function():
    for name in ("jit", "vmap", "checkpoint"):
        assert private.transformation_of(getattr(jax, name)(halve))[:2] == (name, halve)
    assert private.transformation_of(halve) is None


def test_a_jaxpr_shows_which_inputs_it_reads():
    jaxpr = jax.make_jaxpr(lambda a, b, c: (jnp.sin(a), c))(1.0, 2.0, 3.0)
    assert private.inputs_read(jaxpr) == [True, False, True]


def test_a_custom_function_shows_the_place_of_its_rule():
    place = f"{__file__}:{halve.__code__.co_firstlineno}"
    backward, forward, partial = jax.custom_vjp(jnp.sin), *map(jax.custom_jvp, [jnp.sin] * 2)
    backward.defvjp(jnp.sin, halve)
    forward.defjvp(halve)
    partial.defjvps(halve)
    functions = backward, forward, partial, jax.custom_gradient(halve)
    assert list(map(private.place_of_rule, functions)) == [place] * 4


def test_a_primitive_shows_whose_it_is():
    own = jax.extend.core.Primitive("own")
    own.def_impl(halve)
    assert private.is_third_party(own) and not private.is_third_party(jax.lax.sin_p)


def test_jitted_calls_and_gradients_are_routed_with_nothing_traced_again():
    traces, calls = [], []

    def inner(x):
        return jnp.sin(x)

    jitted = jax.jit(lambda x: traces.append(x) or inner(x))
    jitted(1.0)

    def around(jaxpr, run):
        calls.append(inner.__code__ in private.functions_behind(jaxpr))
        return run(), may_be_fast

    for may_be_fast in (False, True):  # noqa: B007
        with private.around_jitted_calls(around):
            [jitted(1.0) for _ in range(2)]
    assert calls == [True] * 3 and len(traces) == 1
    with private.around_vjp(lambda vjp, *a, **k: calls.append("vjp") or vjp(*a, **k)):
        jax.grad(jnp.sin)(1.0)
    assert calls[-1] == "vjp"
