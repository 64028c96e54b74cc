"""Optimizers and the weight average."""
