"""Reads a pipeline's YAML into a model."""
