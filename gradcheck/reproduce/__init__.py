"""Writes programs that show a fault, or repeat a check, in another process."""
