"""From a run to a program, and the kernels that run it again."""
