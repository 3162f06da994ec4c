"""The frozen types and small helpers that every other package shares."""

VERSION = "0.1.0"
SCHEMA = 1
