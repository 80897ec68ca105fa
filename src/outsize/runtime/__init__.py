"""What every part needs of the system: child processes, pickling, trees of tensors, files, URLs and logging."""
