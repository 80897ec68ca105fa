"""Putting an output that has a value for each point back on the grid that its input came on."""
