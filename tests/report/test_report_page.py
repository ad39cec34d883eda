"""The HTML report, in headless Chromium."""

import html
import itertools
import json
import os
import re
import shutil
import subprocess

import keras
import numpy as np
import pytest
from test_report import FORMAT_1, NASTY, entry, measured, report

import gradcheck
from gradcheck.report.files import read_report, write_report
from gradcheck.report.html import render_html
from gradcheck.results.entry import entry_of
from gradcheck.settings import BACKENDS, DTYPES
from planted import spoiled_layer

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)


pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)];
const cases = () => all("#rows th").map((cell) => cell.firstChild.textContent);
const set = (id, value, event) => {
    byId(id).value = value;
    byId(id).dispatchEvent(new Event(event));
};
"""


def evaluate(tmp_path, content, script, *flags):
    """What `script` returns, run in the page."""
    probe = f"<script>{HELPERS} document.title = JSON.stringify((() => {{ {script} }})());</script>"
    page = tmp_path / "page.html"
    page.write_text(
        render_html(content).replace("</body>", probe + "</body>"), "utf-8", "backslashreplace"
    )
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = [CHROMIUM, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    command.append(f"--user-data-dir={tmp_path / 'profile'}")
    if os.geteuid() == 0:  # Chromium does not start as root with its sandbox
        command.append("--no-sandbox")
    ran = subprocess.run(
        [*command, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    )
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", ran.stdout)[1]))


def test_failures_come_first_with_their_pictures(tmp_path):
    script = """return [
        all("section").map((s) => s.id).slice(0, 3),
        all("#fail svg.where path").length > 0,
        all("#fail svg.steps polyline").length > 0,
        all("[src], link").length,
        all("#matrix td.fail")[0].textContent[0],
    ]"""
    found = evaluate(tmp_path, read_report(FORMAT_1), script)
    assert found == [["fail", "known", "inconclusive"], True, True, 0, "✗"]


def test_filter_sort_and_paging(tmp_path):
    content = report(*(entry(f"op{k}", error=k * 1e-11) for k in range(1000)), entry("bad", "fail"))
    script = """
        const seen = [cases().length, cases()[0]];
        set("verdict", "fail", "change"); seen.push(cases());
        set("verdict", "", "change"); set("filter", "op99 float64", "input");
        all("#heads button")[6].click(); seen.push(cases().slice(0, 2));
        all("#heads button")[6].click(); seen.push(cases().slice(0, 2));
        return seen;"""
    assert evaluate(tmp_path, content, script) == [
        200,
        "bad",
        ["bad"],
        ["op99", "op990"],
        ["op999", "op998"],
    ]


def test_names_stay_text(tmp_path):
    nasty = entry(
        NASTY, "fail", message=NASTY, dtype=NASTY, notes=[NASTY], findings=[{"picture": [NASTY]}]
    )
    script = """const start = (text) => text.slice(0, 10);
        return [all("img").length, start(cases()[0]), start(all("#fail code")[0].textContent)]"""
    assert evaluate(tmp_path, report(nasty, environment={NASTY: NASTY}), script) == [
        0,
        NASTY[:10],
        NASTY[:10],
    ]


def test_nothing_scrolls_sideways_on_a_laptop(tmp_path):
    cells = itertools.product(["a_rather_long_name_of_an_op" * 2, "b"], DTYPES, BACKENDS)
    content = report(*(measured(op, dtype=dtype, backend=backend) for op, dtype, backend in cells))
    script = """const parts = all("html, #matrix .scroll, #recommended .scroll");
        return parts.map((part) => part.scrollWidth - part.clientWidth)"""
    assert evaluate(tmp_path, content, script, "--window-size=1280,800") == [0, 0, 0]


def test_a_recommendation_is_found_and_copied(tmp_path):
    content = report(measured("tanh"), measured("softmax", 2e-5), measured(NASTY))
    script = """let copied;
        navigator.clipboard.writeText = (text) => (copied = text);
        set("which", "soft float32", "input");
        const shown = all("#recommended tbody tr:not([hidden])");
        shown[0].querySelector(".copy").click();
        return [shown.length, copied, all("img").length]"""
    assert evaluate(tmp_path, content, script) == [1, "rtol=2e-5, atol=2e-5", 0]


def test_light_and_dark(tmp_path):
    script = "return getComputedStyle(document.body).backgroundColor"
    light, dark = (
        evaluate(tmp_path, report(), script, f"--blink-settings=preferredColorScheme={k}")
        for k in (1, 0)
    )
    assert light == "rgb(255, 255, 255)" != dark


def test_a_blamed_model_is_drawn_by_depth_and_its_names_stay_text(tmp_path):
    layers = [keras.layers.Dense(4, "tanh", name=f"<b>{k}") for k in range(5)]
    model, x = keras.Sequential(layers), np.ones((2, 3), "float32")
    model(x)
    with spoiled_layer(layers[2]):
        result = gradcheck.blame(model, x)
    errors = [row["error"] for row in result.details["by_depth"]]
    assert min(errors[:3]) > 100 * max(errors[3:])
    report = {"format": 1, "environment": {}, "results": [entry_of(result, "id", "op")]}
    write_report(report, tmp_path)
    for page in (result._repr_html_(), (tmp_path / "report.html").read_text()):
        assert page.count('<rect class="culprit"') == 1 and page.count('<rect class="layer"') >= 4
        assert "&lt;b&gt;2" in page and "<b>2" not in page and 'class="where"' in page
    assert "PASS" in gradcheck.check(model, x)._repr_html_()
