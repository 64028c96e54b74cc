"""Checkpoint serialization, format migrations and resuming."""
