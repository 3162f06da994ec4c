"""The Python API: one module or package per command. `start/` holds the setup that the commands share."""
