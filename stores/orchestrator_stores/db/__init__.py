"""Connections and the schema."""
