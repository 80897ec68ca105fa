"""Taking batches from other machines."""
