"""Data preparation, synthesis and training of the shipped weights. It is not part of the wheel."""
