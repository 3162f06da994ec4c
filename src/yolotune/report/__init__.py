"""Shows results: on the terminal, and as YAML, JSON, HTML, tables and scripts."""
