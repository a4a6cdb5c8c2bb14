"""The graph of one step: immutable nodes, their constructors, a checker and a printer."""
