"""Finite differences that know their own error, in NumPy alone.

`layout` numbers the entries of tensors, and `vectors` holds the inputs tensor by tensor.
`scales`, `sampling` and `directions` choose where to move and how far. `slopes` takes the
differences, `differences` reads a slope and an error bound from them, and `smoothness` finds kinks.
`compare` has the one rule by which two values agree.
"""
