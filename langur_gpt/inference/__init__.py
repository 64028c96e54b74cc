"""Inference with a trained model: batched decoding, chat and perplexity."""
