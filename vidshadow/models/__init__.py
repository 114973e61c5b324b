"""The networks, their weight files and their export."""
