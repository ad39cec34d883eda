"""Finite differences and their error bounds, over flat real arrays. NumPy only."""
