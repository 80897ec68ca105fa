"""Moving storages: offloading, prefetching and recomputing, to keep each tier within its limit."""
