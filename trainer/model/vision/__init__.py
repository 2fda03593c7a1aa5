"""Pictures through a model: decoding ahead, the tower's features, the model's inputs, and their probe."""
