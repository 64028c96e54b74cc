"""Linear layers, adapters, and probes of a model's behaviour."""
