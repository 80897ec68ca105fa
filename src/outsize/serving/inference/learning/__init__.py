"""Learning from examples that are posted to the server."""
