"""Population-based training, by workers that share nothing but an exchange."""
