"""Runs the command line and pytest as a user does, in processes of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
PRELUDE = "import gradcheck, keras, numpy as np, pytest, tensorflow as tf\n"


def python(*args, cwd):
    command = [sys.executable, *map(str, args)]
    # Otherwise the new process would take itself for the worker that runs this test.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)


def gradcheck_command(*args, cwd):
    return python("-m", "gradcheck", *args, cwd=cwd)


def write_module(path, source):
    path.write_text(PRELUDE + textwrap.dedent(source))
    return path
