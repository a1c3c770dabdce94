"""The types of task that a pipeline can use."""
