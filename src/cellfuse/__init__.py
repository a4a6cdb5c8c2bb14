"""Write a recurrent cell in plain PyTorch; get one fused kernel for the whole sequence."""

from cellfuse import cells
from cellfuse.capture.record import recomputed
from cellfuse.errors import FallbackWarning, UnsupportedStep
from cellfuse.inspection import explain
from cellfuse.nn.cell import GRUCell, LSTMCell, RNNCell
from cellfuse.nn.convert import convert, revert
from cellfuse.nn.recurrent import Recurrent
from cellfuse.nn.rnn import GRU, LSTM, RNN
from cellfuse.runtime.scan import scan

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "FallbackWarning",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Recurrent",
    "UnsupportedStep",
    "cells",
    "convert",
    "explain",
    "recomputed",
    "revert",
    "scan",
]
