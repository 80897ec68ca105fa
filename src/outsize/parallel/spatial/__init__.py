"""Spatial and sequence parallelism: the slabs of each operation on one sample are dealt among the ranks."""
