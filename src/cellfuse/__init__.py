"""Write a recurrent cell in plain PyTorch; get one fused kernel for the whole sequence."""

from cellfuse import cells
from cellfuse.errors import FallbackWarning, UnsupportedStep
from cellfuse.nn.recurrent import Recurrent
from cellfuse.runtime.scan import scan

__all__ = ["FallbackWarning", "Recurrent", "UnsupportedStep", "cells", "scan"]
