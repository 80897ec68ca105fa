"""What puts the parts below together."""
