"""Where the bytes come from: local and remote files, a cache, and scratch space."""
