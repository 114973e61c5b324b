"""Judges tuned weights on held-out frames, without using the mined targets."""
