"""Writes source code that repeats a call in another process."""
