"""What a run writes: metrics, checkpoints, exports and the report."""
