"""Runs trials in supervised children, and remembers them."""
