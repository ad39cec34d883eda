"""The checks: one file for each, and the helpers that they share."""
