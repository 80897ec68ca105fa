"""Finding out by experiment why a job does not learn."""
