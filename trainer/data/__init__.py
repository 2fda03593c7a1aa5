"""From files to micro-batches: records, samples, steps, batches."""
