"""Real training: launching it, recording it, resuming it, and its warnings."""
