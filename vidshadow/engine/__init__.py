"""The frame step, the estimator that feeds it and the renderer that applies its result."""
