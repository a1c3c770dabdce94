"""Celery's side of a durable canvas: reading one, and giving its callers and errbacks what they expect."""
