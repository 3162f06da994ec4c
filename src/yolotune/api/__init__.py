"""One module for each command, named after it. `start/` has what they all begin with."""
