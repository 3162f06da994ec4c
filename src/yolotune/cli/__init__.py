"""The command line. Each command parses, calls the API and prints. Imports are deferred to keep `--help` fast."""
