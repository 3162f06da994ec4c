"""Estimates of what settings cost in memory and time. The knobs' declarations build on them."""
