"""Training infrastructure: devices, ranks, the trainer, the run directory and logging."""
