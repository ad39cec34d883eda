"""The settings that matter on a GPU, as far as a CPU can show them."""

import pytest
import tensorflow as tf

import gradcheck
from commands import gradcheck_command
from gradcheck.adapters.tensorflow.binding import op_kinds
from gradcheck.adapters.tensorflow.running import devices
from gradcheck.program.program import Trait
from inputs import normal

X, TRAINING = normal(8, 3, dtype="float32"), {"training": True}


@pytest.mark.parametrize("before", [True, False])
def test_tensor_float_32_is_off_during_a_check_and_restored_after_an_error(before, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    settings, seen = tf.config.experimental, set()

    def fn(x):
        seen.add(settings.tensor_float_32_execution_enabled())
        return tf.sin(x)

    settings.enable_tensor_float_32_execution(before)
    try:
        assert gradcheck.check(fn, X) and seen == {False}
        with pytest.raises(ZeroDivisionError):
            gradcheck.check(lambda x: 1 / 0, X)
        assert settings.tensor_float_32_execution_enabled() is before
    finally:
        settings.enable_tensor_float_32_execution(True)


def test_workers_are_asked_for_memory_growth(tmp_path):
    source = (
        "import os\ndef test_it():\n    assert os.environ['TF_FORCE_GPU_ALLOW_GROWTH'] == 'true'"
    )
    (tmp_path / "test_it.py").write_text(source)
    assert gradcheck_command("run", "test_it.py", cwd=tmp_path).returncode == 0


def test_a_hidden_gpu_does_not_count(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: ["a card"])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [])
    assert not devices.has_gpu()


def test_no_process_starts_beside_one_that_holds_the_whole_card(monkeypatch):
    monkeypatch.setattr(devices, "leaves_room_on_the_gpu", lambda: False)
    result = gradcheck.check_determinism(tf.sin, X, fresh_process=True)
    assert result.reason_code == "unsupported" and "TF_FORCE_GPU_ALLOW_GROWTH" in result.reason


def test_the_recurrent_ops_of_cudnn_can_have_a_twin():
    assert not op_kinds.traits("CudnnRNNV3") & Trait.OPAQUE
    assert op_kinds.traits("EagerPyFunc") & Trait.OPAQUE
