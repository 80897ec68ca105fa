"""Each process runs the whole model on a part of the batch."""
