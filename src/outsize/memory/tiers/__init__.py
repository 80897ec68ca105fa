"""The kinds of memory that operations run in, each with a way to offload storages below it."""
