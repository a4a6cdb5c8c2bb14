"""Ready cells: plain modules, called as `y, state = cell(x, state)` by `scan` or by your own loop."""

from cellfuse.cells._attention import AttentionLSTM
from cellfuse.cells._gru import LayerNormGRU, LiGRU, ResetBeforeGRU
from cellfuse.cells._indrnn import IndRNN
from cellfuse.cells._lstm import MILSTM, LayerNormLSTM, PeepholeLSTM
from cellfuse.cells._slstm import SLSTM
from cellfuse.cells._wrappers import LockedDropout, Zoneout

__all__ = [
    "MILSTM",
    "SLSTM",
    "AttentionLSTM",
    "IndRNN",
    "LayerNormGRU",
    "LayerNormLSTM",
    "LiGRU",
    "LockedDropout",
    "PeepholeLSTM",
    "ResetBeforeGRU",
    "Zoneout",
]
