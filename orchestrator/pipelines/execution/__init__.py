"""Runs a pipeline's job on the engine."""
