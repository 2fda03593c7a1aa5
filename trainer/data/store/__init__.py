"""Prepared samples on disk, and their cache."""
