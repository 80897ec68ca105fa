"""Preprocessing once, into a few large shards."""
