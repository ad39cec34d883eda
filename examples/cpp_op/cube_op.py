"""Builds a C++ op against the installed TensorFlow, loads it and registers it for checking.

gradcheck run examples/cpp_op
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf

import gradcheck

SOURCE = Path(__file__).with_name("cube.cc")
LIBRARY = SOURCE.with_name(f"cube-{tf.__version__}.so")

if not LIBRARY.exists() or LIBRARY.stat().st_mtime < SOURCE.stat().st_mtime:
    if shutil.which("g++") is None:
        pytest.skip("needs g++ to build the op", allow_module_level=True)
    draft = LIBRARY.with_suffix(f".{os.getpid()}.so")  # several workers may build at once
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-O1", "-w", SOURCE, "-o", draft, *flags], check=True
    )
    draft.replace(LIBRARY)

library = tf.load_op_library(str(LIBRARY))


@tf.RegisterGradient("ExampleCube")
def cube_gradient(op, dy):
    return library.example_cube_grad(op.inputs[0], dy)


@gradcheck.register(inputs=[gradcheck.array("b n")])
def cube(x):
    return library.example_cube(x)
