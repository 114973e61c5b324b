"""User control over where shadows are removed: masks, and clicks that are tracked through a shot."""
