"""Background work beside each worker, and repair."""
