"""The consumers of the frame loop's results."""
