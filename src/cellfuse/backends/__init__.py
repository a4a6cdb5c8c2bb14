"""Ways to run a graph: in torch ops, which defines its meaning, or as generated code."""
