"""Pipeline and branch parallelism: each rank runs a part of the model on the whole batch."""
