"""Taking the random part out of a transform, so that what is left prepares a sample for validation and prediction."""
