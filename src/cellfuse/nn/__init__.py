"""Modules that replace those of `torch.nn`."""
