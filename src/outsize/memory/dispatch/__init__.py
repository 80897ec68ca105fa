"""Seeing operations: the dispatch mode, and the engine that runs each operation within the limit."""
