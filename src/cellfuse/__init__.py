"""Write a recurrent cell in plain PyTorch; get one fused kernel for the whole sequence."""

from cellfuse.errors import FallbackWarning, UnsupportedStep
from cellfuse.runtime.scan import scan

__all__ = ["FallbackWarning", "UnsupportedStep", "scan"]
