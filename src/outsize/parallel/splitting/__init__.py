"""Each process runs a part of the model on the whole batch."""
