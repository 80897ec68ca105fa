"""`outsize demo`."""
