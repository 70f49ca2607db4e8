"""One declaration for each sequence operator, which the rest of the package reads.

This package is for those who add a cell, and may change between releases.
"""

from torch_ext.cells.gru import GRU
from torch_ext.cells.lstm import LSTM
from torch_ext.cells.rnn import RNN
from torch_ext.cells.svdf import SVDF

CELLS = {cell.name: cell for cell in (GRU, LSTM, RNN)}
OPERATORS = {**CELLS, SVDF.name: SVDF}
