"""Derives training targets and two-branch pairs from unlabelled footage."""
