"""The examples in the docs that need third-party libraries run as written."""

import re
import runpy

import pytest

from commands import ROOT


@pytest.mark.parametrize(("page", "checks"), [("pytorch.md", 2), ("jax.md", 3)])
def test_the_examples_that_a_page_opens_with(tmp_path, capsys, page, checks):
    for library in ("transformers", "flax", "equinox"):
        pytest.importorskip(library, reason="`make field` installs it")
    examples = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(examples))
    runpy.run_path(str(tmp_path / "page.py"))
    assert capsys.readouterr().out.count("PASS") == checks
