"""Fails first when an upgrade moves a private name that gradcheck relies on."""

import keras
import numpy as np
import tensorflow as tf

import gradcheck
from commands import python
from gradcheck.adapters.tensorflow import coverage, private
from gradcheck.frameworks.keras import private as keras_private


def test_ops_are_reported_and_can_run_again_in_float32():
    seen, x = [], tf.constant([[1.0, 2.0]], tf.float16)
    with private.listening_to_ops(lambda *op: seen.append(op)):
        y = tf.matmul(x, x, transpose_b=True)
    ((name, inputs, attrs, outputs),) = seen
    assert name == "MatMul" and inputs[0] is x and outputs[0] is y and not private.is_stateful(name)
    wide = [tf.cast(x, tf.float32)] * 2
    assert (
        private.op_runner(name, private.retyped(name, attrs, {tf.float16: tf.float32}), 1)(*wide)[0]
        == 5.0
    )


def test_an_op_that_first_ran_with_no_listener_is_reported_later():
    seen, sine = [], private.op_runner("Sin", {"T": tf.float32.as_datatype_enum}, 1)
    sine(x := tf.ones(1))
    with private.listening_to_ops(lambda name, *_: seen.append(name)):
        sine(x)
    assert seen == ["Sin"]


def test_custom_gradients_are_seen():
    def body(x):
        return x, lambda dy: dy

    seen, decorated = [], tf.custom_gradient(body)
    with private.around_custom_gradients(lambda run, f, *rest: seen.append(f) or run(f, *rest)):
        decorated(tf.ones(1))
    decorated(tf.ones(1))
    assert seen == [body] and private.custom_gradient_body(decorated) is body


def test_gradient_functions_are_listed_and_reported():
    ran = []
    with coverage.listening_to_gradients(ran.append):
        gradcheck.check(tf.sin, np.ones(1))
    assert "Sin" in ran and "Cos" not in ran and "Cos" in private.registered_gradients()


def test_it_is_known_who_wrote_a_gradient_function(monkeypatch):
    assert private.rule_module("Sin").startswith("tensorflow.")
    assert private.rule_module("Floor").startswith("tensorflow")
    monkeypatch.setitem(private.ops.gradient_registry._registry["Sin"], "type", lambda op, dy: dy)
    assert private.rule_module("Sin") == __name__


def test_a_copied_layer_shares_nothing():
    layer = keras.Sequential([keras.layers.Dense(2, dtype="float16"), keras.layers.Dropout(0.5)])
    x = np.ones((1, 2), np.float32)
    y, twin = layer(x), keras_private.copy_layer(layer, widen=True)
    np.testing.assert_allclose(twin(x), y, atol=2e-3)
    assert [v.path for v in twin.variables] == [v.path for v in layer.variables]
    twin.layers[0].bias.assign([1, 1])
    assert twin.layers[0].compute_dtype == "float32" and not layer.layers[0].bias.numpy().any()


def test_settings_can_be_read():
    assert private.is_jit_compiled(tf.function(tf.sin, jit_compile=True))
    assert {private.onednn_is_on(), private.op_determinism_is_on()} <= {True, False}


def test_tensors_are_made_read_and_added_without_the_usual_checks():
    tensor = private.eager_tensor(np.array(1.5, tf.bfloat16.as_numpy_dtype))
    (total,) = private.simple_op("AddV2", T=tf.bfloat16)(tensor, tensor)
    assert private.numbers_of(total).shape == () and private.numbers_of(total) == 3


def test_graphs_are_seen():
    seen, graph = [], tf.function(tf.sin).get_concrete_function(tf.ones(1))
    with private.around_concrete_functions(
        lambda run, f, *a, **k: seen.append(f) or run(f, *a, **k)
    ):
        graph(tf.ones(1))
        assert private.call_graph(graph, [tf.zeros(1)], []) == 0
    assert seen == [graph, graph]


def test_a_called_graph_is_found():
    inner = tf.function(tf.sin, autograph=False)
    graph = tf.function(lambda x: inner(x), autograph=False).get_concrete_function(tf.ones(1)).graph
    (call,) = (op for op in graph.get_operations() if "PartitionedCall" in op.type)
    called = private.signature_of(*private.called_function(call, "f"))[0]
    assert "Sin" in [op.type for op in called.get_operations()]


def test_an_identity_is_a_new_tensor_that_a_tape_follows():
    x = tf.ones(1)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = private.identity(x)
    assert y is not x and tape.gradient(y, x) == 1


def test_a_tape_can_be_paused():
    x = tf.ones(1)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with private.tapes_paused():
            y = x * 2
    assert tape.gradient(y, x) is None


def test_autograph_converts_inside_a_plain_trace():
    def halved(x):
        return x / len(x)

    assert tf.function(private.with_autograph(halved), autograph=False)(tf.ones(2))[0] == 0.5


def test_keras_state_can_be_reached():
    keras.random.normal(())
    assert isinstance(*keras_private.keras_global_seed(), keras.Variable)
    optimizer, weight = keras.optimizers.SGD(), keras.Variable(1.0)
    optimizer.build([weight])
    assert keras_private.optimized_variables(optimizer)[0] is weight
    embedded = keras.layers.Embedding(2, 1, mask_zero=True)(np.array([[1, 0]]))
    assert keras_private.keras_mask(embedded).numpy().tolist() == [[True, False]]


def test_a_dense_tables_unused_keys_are_known():
    table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2)
    assert [int(key) for key in private.unused_keys(table)] == [-1, -2]


def test_a_name_that_has_moved_stops_only_what_needs_it(tmp_path):
    program = """if True:
        import sys, numpy as np, tensorflow as tf, gradcheck
        from tensorflow.python.framework import op_callbacks
        del op_callbacks.add_op_callback
        sys.modules["tensorflow.python.eager.polymorphic_function.atomic_function"] = None
        print(gradcheck.check(tf.sin, np.ones(2)))
        print(gradcheck.check(lambda x: x * tf.stop_gradient(x), np.ones(2)).verdict)
    """
    said = python("-c", program, cwd=tmp_path).stdout
    assert said.startswith("PASS") and said.endswith("fail\n")
    assert f"without a float64 twin, as tensorflow {tf.__version__} has no" in said


def test_a_reported_op_runs_again_through_its_python_function():
    seen, parts = [], [tf.ones(2), tf.zeros(1)]
    with private.listening_to_ops(lambda *op: seen.append(op)):
        tf.concat(parts, 0)
    name, inputs, attrs, (output,) = seen[-1]
    assert list(private.raw_op(name, attrs, 1)(*inputs)) == list(output)


def test_tapes_reads_and_values_that_leave_are_reported():
    seen, variable = [], tf.Variable(1.0)

    def around(run, first, *rest, **options):
        seen.append(first)
        return run(first, *rest, **options)

    with private.around_recording(seen.append, seen.append), tf.GradientTape() as tape:
        with private.around_variable_reads(around):
            value = tf.raw_ops.ReadVariableOp(resource=private.handle_of(variable), dtype="float32")
        assert private.is_recording() and private.whole_variable(variable) is variable
    with private.around_leaving(around):
        value.numpy()
    assert list(map(id, seen)) == list(map(id, [tape, variable, tape, value]))
    assert tape.gradient(value, variable) == 1
