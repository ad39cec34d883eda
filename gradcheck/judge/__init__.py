"""Compares an autodiff derivative with measured slopes, and gives an outcome for each input.

The judge works on NumPy arrays, through the `Problem` protocol. It knows no framework, and does
not know whether a problem is the real function or its twin. Start at `judge.py`.
"""
