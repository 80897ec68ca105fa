"""Making batches on threads and processes, so that they depend on the seed alone."""
