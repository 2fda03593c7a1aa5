"""From a step's samples to its gradient."""
