"""The frame loop, its outputs, and the jobs that connect them to files."""
