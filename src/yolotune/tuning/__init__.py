"""Finds the fastest stable settings: `search/` decides what to time, `measure/` times it, `predict/` estimates."""
