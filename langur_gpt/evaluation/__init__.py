"""Scoring, tasks and metrics."""
