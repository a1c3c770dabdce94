"""Runs Celery canvases on the engine. A chain is one run, and each member of a group is a child of it."""
