"""How processes start, find each other, exchange tensors and fail."""
