"""Storages whose bytes are missing, and how they are computed when somebody needs them."""
