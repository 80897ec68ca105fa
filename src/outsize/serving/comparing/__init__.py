"""Finding where two models part, and why."""
