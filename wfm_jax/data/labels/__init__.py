"""Subject-level and time-stamped labels."""
