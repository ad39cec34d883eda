"""Reading, merging, comparing and rendering reports."""

import copy
import json
from pathlib import Path

import pytest

from gradcheck.cli import main
from gradcheck.report import analysis, files, terminal
from gradcheck.report.markdown import render_markdown
from gradcheck.report.recommendations import recommendations

FORMAT_1 = Path(__file__).parents[1] / "data/report-format-1.json"


NASTY = "<img src=x onerror=alert(1)>|`*[a](http://b) @all \x1b[31m\n</script>\ud800"


def entry(id="a", verdict="pass", error=1e-9, tolerance=1e-7, **fields):
    setting = {"op": id, "check": "gradient", "dtype": "float64", "backend": "eager"}
    return {
        "id": id,
        **setting,
        "verdict": verdict,
        "error": error,
        "tolerance": tolerance,
        **fields,
    }


def report(*entries, **fields):
    return {"format": 1, "environment": {}, "results": list(entries), **fields}


def saved(folder, name, content):
    (folder / name).write_text(json.dumps(content))
    return str(folder / name)


def test_a_format_1_file_opens_whole(tmp_path):
    assert main(["report", str(FORMAT_1), "--out", str(tmp_path)]) == 0
    assert files.read_report(tmp_path) == json.loads(FORMAT_1.read_text())
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "report.html",
        "report.json",
        "report.md",
    ]
    json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_report_saved_again_reads_the_same(tmp_path, encoding):
    original = files.read_report(FORMAT_1)
    (tmp_path / "again.json").write_text(
        json.dumps(original, indent=1, ensure_ascii=False), encoding, newline="\r\n"
    )
    assert files.read_report(tmp_path / "again.json") == original


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FORMAT_1.read_bytes()[:500], "truncated"),
        (b"", "empty"),
        (b"\x80\x81\x82\x83\x84", "not JSON text"),
        (b"[1]", "not a gradcheck report"),
        (b"[" * 100_000, "not a gradcheck report"),
        (json.dumps(report(format=2)).encode(), "format 2 is newer"),
        (json.dumps(report({"id": "a"})).encode(), "result 1 has no valid 'op'"),
        (json.dumps(report(entry(error="small"))).encode(), "no valid 'error'"),
        (b" " * 200_001, "too large"),
        (json.dumps(report(entry(details={"allclose": {}}))).encode(), "no valid 'rtol'"),
        (json.dumps(report(entry(culprits=[3]))).encode(), "a culprit of result 1"),
        (json.dumps(report(recommendations=[{}])).encode(), "a recommendation has no"),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_one_line_and_status_2(tmp_path, capsys, monkeypatch, content, message):
    monkeypatch.setattr(files, "LARGEST_FILE", 200_000)
    (tmp_path / "bad.json").write_bytes(content)
    assert main(["report", str(tmp_path / "bad.json"), "--out", str(tmp_path / "out")]) == 2
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and "bad.json" in error and message in error
    assert not (tmp_path / "out").exists()


def test_a_failed_write_leaves_the_old_report(tmp_path, monkeypatch):
    files.write_report(report(entry()), tmp_path)
    before, write = {path: path.read_bytes() for path in tmp_path.iterdir()}, Path.write_bytes

    def full_disk(path, content):
        write(path, content[:10])
        raise OSError("no space")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="no space"):
        files.write_report(report(entry("b")), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_merging_keeps_everything_and_notices_a_lost_shard(tmp_path):
    first = saved(tmp_path, "1.json", report(entry("a"), entry("b"), shards=["1/3"]))
    second = saved(tmp_path, "2.json", report(entry("a"), entry("b", "fail"), shards=["2/3"]))
    main(["report", first, second, "--out", str(tmp_path)])
    merged = files.read_report(tmp_path)
    assert [e["id"] for e in merged["results"]] == ["a", "b", "b (run 2)"] and not merged[
        "complete"
    ]


@pytest.mark.parametrize(
    ("old", "new", "heading", "status"),
    [
        ([entry()], [entry(verdict="fail")], "new failures", 1),
        ([entry()], [entry(verdict="inconclusive")], "new failures", 1),
        ([], [entry(verdict="fail")], "new failures", 1),
        ([entry(verdict="fail")], [entry()], "fixed", 0),
        ([entry()], [], "vanished cases", 0),
        ([], [entry()], "new cases", 0),
        ([entry(error=1e-13)], [entry(error=5e-8)], "errors that grew", 1),
        ([entry(error=0)], [entry(error=1e-12)], "no changes", 0),
        ([entry(verdict="fail")], [entry(verdict="fail")], "no changes", 0),
    ],
)
def test_diff(tmp_path, capsys, old, new, heading, status):
    assert (
        main(["diff", saved(tmp_path, "old", report(*old)), saved(tmp_path, "new", report(*new))])
        == status
    )
    assert capsys.readouterr().out.startswith(heading)


def test_a_loose_override_is_flagged():
    entries = entry("a", error=3e-9, scale=10, rtol=1e-3), entry("b", error=3e-9, rtol=1e-7)
    assert analysis.notices(report(*entries)) == [
        "a: the override in float64 is far looser than needed; rtol=2e-8, atol=2e-7 would do"
    ]


def measured(op="op", rtol=1e-6, shape=(3,), high=1, **fields):
    found = {"rtol": rtol, "atol": rtol, "values": {"rtol": 1e-7, "atol": 0}}
    found |= {"tighter": {}, "shapes": {"x": list(shape)}, "ranges": {"x": [0, high]}}
    setting = {"op": op, "dtype": "float32", "framework": "jax", "details": {"allclose": found}}
    return entry(**setting | fields)


def test_recommendations_stand_apart_where_they_differ():
    entries = [
        measured(rtol=5e-7, high=2),
        measured(),
        measured(backend="jit", high=2),
        measured(backend="xla", rtol=9e-6),
        measured(framework="torch"),
        measured(shape=(999,), rtol=1e-4),
    ]
    rows = recommendations(report(*entries))
    assert [(r["framework"], r["backends"], r["rtol"], r["ranges"]["x"][1]) for r in rows] == [
        ("jax", ["eager", "jit"], 1e-6, 2),
        ("jax", ["xla"], 9e-6, 1),
        ("jax", ["eager"], 1e-4, 1),
        ("torch", ["eager"], 1e-6, 1),
    ]


@pytest.mark.parametrize(
    ("failure", "left"),
    [
        ({"framework": "jax"}, []),
        ({"check": "test"}, []),
        ({"framework": "jax", "known_fault": "why", "dtype": "float16"}, ["float32"]),
        ({"framework": "torch"}, ["float16", "float32"]),
    ],
)
def test_an_op_that_failed_gets_no_recommendation(failure, left):
    entries = measured(), measured(dtype="float16"), entry("op", "fail", **failure)
    assert [row["dtype"] for row in recommendations(report(*entries))] == left


@pytest.mark.parametrize(
    "path", sorted(FORMAT_1.parent.glob("report-*.json")), ids=lambda p: p.stem
)
def test_an_earlier_report_opens_whole_and_merges_with_a_new_one(tmp_path, capsys, path):
    old = json.loads(path.read_text())
    assert main(["report", str(path), "--out", str(tmp_path)]) == 0
    assert files.read_report(tmp_path) == old
    assert "from an earlier version" in (tmp_path / "report.md").read_text()
    new = saved(tmp_path, "new.json", report(*old["results"], measured()))
    assert main(["diff", str(path), new]) == 0 and "new cases (1)" in capsys.readouterr().out
    assert main(["report", new, str(path), "--out", str(tmp_path)]) == 0
    first, *rest = files.read_report(tmp_path)["recommendations"]
    assert first["op"] == "op" and rest == old["recommendations"]


def test_an_unneeded_tolerance_is_flagged():
    def declared(id, needed):
        return entry(id, op="op", details={"tolerance_reason": "fast", "tolerance_needed": needed})

    assert analysis.notices(report(declared("a", False))) == [
        "op: its tolerance is no longer needed: fast"
    ]
    assert not analysis.notices(report(declared("a", False), declared("b", True)))


def test_names_stay_text_in_markdown_and_the_terminal(tmp_path):
    nasty = report(entry(NASTY, "fail", reason=NASTY, message=NASTY))
    files.write_report(copy.deepcopy(nasty), tmp_path)
    (row,) = [line for line in (tmp_path / "report.md").read_text().splitlines() if "img" in line]
    assert not any(markup in row for markup in ("<img", "@all", "[a]", "://", "\x1b"))
    assert row.replace("\\|", "").count("|") == 5
    assert all(
        line.isprintable()
        for line in [terminal.row(nasty["results"][0]), *terminal.failure_lines(nasty)]
    )
    assert files.read_report(tmp_path)["results"] == nasty["results"]


def test_markdown_stays_short():
    many = report(*(entry(f"case{k}" * 99, "fail", reason="why " * 999) for k in range(3000)))
    assert len(render_markdown(many)) < 10_000
