"""Sampling, for evaluation, prediction and rewards."""
