"""What is known of an operation before it runs: its operator, its arguments and the memory that it takes."""
