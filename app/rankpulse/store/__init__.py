"""The database. All SQL is in this package."""
