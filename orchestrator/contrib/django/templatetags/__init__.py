"""Template filters for the admin's pages."""
