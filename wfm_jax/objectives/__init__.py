"""Training objectives: each wraps an encoder with its masking, its heads and its loss."""
