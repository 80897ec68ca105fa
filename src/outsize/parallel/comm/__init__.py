"""How ranks start, find each other, run collectives and fail."""
