"""Support code for the root files: data, runtime, inference, model formats and the CLI."""
