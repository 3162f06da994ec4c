"""Presents results: on the terminal, in notebooks, and as YAML, JSON, HTML, tables and scripts."""
