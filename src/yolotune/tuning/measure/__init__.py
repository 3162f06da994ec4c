"""Runs trials in supervised child processes, and turns their reports into times for the full job."""
