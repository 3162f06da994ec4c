"""Reads what users type and write: YAML files, Ultralytics arguments, presets and plans."""
