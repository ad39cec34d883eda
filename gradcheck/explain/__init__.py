"""Explains a fault that the judge has confirmed. Nothing here can change a verdict.

`extent` says where the wrong entries lie, and `causes` what kind of mistake it is. For `blame`,
`imbalances` finds the ops to suspect, and `naming` puts a culprit into words.
"""
