"""The application's own transactions, sessions and models."""
