"""Pure functions from what is known to what the user should do."""
