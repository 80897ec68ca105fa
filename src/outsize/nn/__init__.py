"""Plain torch: samples that differ in size, augmenting a batch, and recognising Keras's models."""
