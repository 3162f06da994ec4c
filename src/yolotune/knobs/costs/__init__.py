"""What settings cost in memory and time. Declarations build on `rules`, `priors` and `images`."""
