"""Deciding what to evict, and whether to offload or recompute it. There is no torch in this."""
