"""Training objectives other than next-token prediction. Each is a `loss` for train()."""
