"""Readers and writers for video and image files. No other package imports PyAV."""
