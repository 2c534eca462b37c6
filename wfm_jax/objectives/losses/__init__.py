"""Loss functions over the whole global batch, and the helpers that they share."""
