"""Quality and speed measurements of the real output. docs/evaluate.md defines the metrics."""
