"""Attention within segments. It builds no mask over the row."""
