"""From a run to a Program, and from a Program's ops to kernels."""
