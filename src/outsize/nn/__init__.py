"""Layers and losses in plain torch, for batches whose samples differ in size."""
