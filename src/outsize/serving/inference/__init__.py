"""A server for the Open Inference Protocol."""
