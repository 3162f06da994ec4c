"""The commands. Each parses, calls and prints, and imports what it needs only when it runs, so that help is instant."""
