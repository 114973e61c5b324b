"""A camera or stream in real time."""
