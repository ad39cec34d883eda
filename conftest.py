"""Set-up for the project's own tests."""

import gradcheck

pytest_plugins = ["pytester"]

gradcheck.use_logical_cpus(2)  # before any test module runs an op
