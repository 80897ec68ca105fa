"""Plain torch: samples that differ in size, and augmenting a batch."""
