"""Time-to-event outcomes built from diagnosis and follow-up tables."""
