"""Training: data, synthesis, losses and the loop."""
