"""Estimates the time and the memory of settings that have not been timed, from the knobs' costs and the trials."""
