"""Exporting a model, and proving that the copy gives the same."""
