"""Checks to run before trusting an extended context. Each module measures, and shows its rows."""
