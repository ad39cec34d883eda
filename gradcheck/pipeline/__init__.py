"""The check of a gradient against its slope, from a bound call to a result.

`derivative.py` has the stages of one check. `orders.py` and `standards.py` decide which derivatives
are checked against what, and `examine.py` adds the culprits.
"""
