"""Django's record of the model that carries the permissions. The tables have migrations of their own."""
