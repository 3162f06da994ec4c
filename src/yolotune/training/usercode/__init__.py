"""The user's own code: what it has changed, how it reaches other processes, and what it may write there."""
