"""The kinds of memory that operations run in, each with a way to park storages below it."""
