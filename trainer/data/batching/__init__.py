"""From samples to steps and micro-batches."""
