"""Spreading a step over ranks."""
