"""Many processes on one job: starting them, talking among them, and the ways to share the work."""
