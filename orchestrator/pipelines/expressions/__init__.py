"""The `${...}` expressions of pipelines."""
