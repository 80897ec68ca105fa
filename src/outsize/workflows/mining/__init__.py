"""Scoring candidates in another process, and training on the hard ones."""
