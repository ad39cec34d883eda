"""The time that the suites and the audit take, over the time that they took in the release."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RELEASE, HERE = "3546aa1", Path(__file__).parent
# The arguments of each job, and one op in how many it runs.
JOBS = {
    "The eight released suites": (["run", "-k", "not test_models"], 1),
    "The default audit, one op in 4": (["audit"], 4),
    "The second-order audit, one op in 16": (["audit", "--second-order"], 16),
}


def install_release(folder):
    """Returns where it can be imported from."""
    source, site = folder / "source", folder / "site"
    for command in (
        ["git", "clone", "--quiet", HERE.parent, source],
        ["git", "-C", source, "checkout", "--quiet", RELEASE],
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source],
    ):
        subprocess.run(command, check=True)
    return site


def timed(arguments, every, paths):
    """The seconds of the whole run, and of each case by its id."""
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, HERE])),
        "PYTEST_PLUGINS": "sampling",
        "GRADCHECK_SAMPLE": str(every),
    }
    command = [sys.executable, "-m", "gradcheck", *arguments, "--quiet", "--report", "."]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        results = json.loads(Path(folder, "report.json").read_text())["results"]
    return seconds, {entry["id"]: entry["seconds"] or 0.0 for entry in results}


def run():
    print("\n| Work | Release | Now | Ratio | Ratio on the results that both have |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        site = install_release(Path(folder))
        for name, job in JOBS.items():
            (before, old), (now, new) = timed(*job, [site]), timed(*job, [])
            shared = old.keys() & new.keys()
            alike = sum(new[key] for key in shared) / sum(old[key] for key in shared)
            print(
                f"| {name} | {len(old)} results, {before:.0f} s | {len(new)} results, {now:.0f} s "
                f"| {now / before:.2f} | {alike:.2f} ({len(shared)} results) |",
                flush=True,
            )
