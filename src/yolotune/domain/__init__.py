"""Frozen types that every other part shares."""

VERSION = "0.1.0"
SCHEMA = 1
