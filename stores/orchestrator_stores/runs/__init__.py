"""The SQL that the engine runs."""
