"""What to train, and the one loop that trains it."""
