"""What every check returns: the result itself, its text, and how several become one."""
