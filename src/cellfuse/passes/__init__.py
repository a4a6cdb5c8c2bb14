"""Rewrites of the graph: splitting, differentiating, and choosing what to save."""
