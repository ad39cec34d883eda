"""The examples in the docs that need third-party libraries run as written."""

import re
import runpy

import pytest

from commands import ROOT


def test_the_examples_of_a_users_own_call(tmp_path):
    for library in ("transformers", "flax"):
        pytest.importorskip(library, reason="`make field` installs it")
    examples = re.findall(r"```py\n(.*?)```", (ROOT / "docs/calls.md").read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(examples))
    assert {"model", "layer"} <= runpy.run_path(str(tmp_path / "page.py")).keys()
