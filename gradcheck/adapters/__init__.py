"""A folder for each framework, which implements the protocol in `gradcheck.frameworks`.

Each has the same parts, from the bottom: `binding` for tensors and state, `recording` for programs,
`running` for derivatives, `observing` for training steps, `scripts` for bug reports, and
`adapter.py`, which puts them together. The modules beside the folders hold what all three would
otherwise repeat.
"""
