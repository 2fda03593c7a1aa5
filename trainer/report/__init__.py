"""What a run shows: metrics, progress, trackers and the page."""
