import gradcheck


def pytest_pycollect_makemodule() -> None:
    """Before the first op, and not in a process that only hands out tests."""
    gradcheck.use_logical_cpus(2)  # for the replica cases
