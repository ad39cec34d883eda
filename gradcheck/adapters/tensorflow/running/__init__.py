"""Eagerly, in a graph, under XLA, on replicas and as real programs do."""
