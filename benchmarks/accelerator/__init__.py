"""Checks and timings on whatever device is present."""
