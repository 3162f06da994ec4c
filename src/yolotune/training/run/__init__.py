"""Real training: its one launcher, its record, resuming, and the warnings that it gives."""
