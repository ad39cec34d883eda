"""A recorded run as plain data, its one interpreter, and its proof."""
