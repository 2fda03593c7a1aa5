"""Convolutions and scans over a row of many samples, which may share prefixes and lie on several ranks."""
