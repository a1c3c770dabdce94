"""The inbox and events."""
