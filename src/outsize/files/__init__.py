"""What data and weights both ask of a file: its address, and that it is written whole."""
