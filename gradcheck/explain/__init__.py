"""Says where the wrong entries of a confirmed fault lie, and what kind of mistake it is."""
