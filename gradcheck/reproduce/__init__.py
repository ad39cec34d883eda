"""Recovers source code, for the scripts that show a fault."""
