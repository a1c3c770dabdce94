"""What users write, and the `Definition` that it is compiled to."""
