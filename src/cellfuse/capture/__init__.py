"""From a PyTorch step to a graph. Every use of private torch API lives in this package."""
