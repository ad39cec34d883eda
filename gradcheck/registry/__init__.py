"""Op declarations, input specs and the search for inputs that break a gradient."""
