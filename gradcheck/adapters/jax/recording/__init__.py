"""From a jaxpr to a program, and the kernels that run it again."""
