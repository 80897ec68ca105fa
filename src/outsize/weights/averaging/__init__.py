"""The mean of saved weights, from file to file."""
