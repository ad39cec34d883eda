"""Runs the command line and pytest as a user does, in processes of their own."""

import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
PRELUDE = "import gradcheck, keras, numpy as np, pytest, tensorflow as tf\n"


def python(*args, cwd):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def gradcheck_command(*args, cwd):
    return python("-m", "gradcheck", *args, cwd=cwd)


def write_module(path, source):
    path.write_text(PRELUDE + textwrap.dedent(source))
    return path
