"""Running one message."""
