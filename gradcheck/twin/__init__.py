"""The two kinds of Problem: the real function, and its twin in float64."""
