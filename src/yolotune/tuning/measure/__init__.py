"""Runs bursts in supervised children, and remembers them."""
