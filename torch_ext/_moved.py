"""Pickles name a class by its module. This opens those of releases that kept it elsewhere."""

import sys

import torch

from torch_ext.functional.gru import GRUOutput
from torch_ext.functional.lstm import LSTMOutput, LSTMWeights
from torch_ext.functional.svdf import SVDFOutput

_STORED_AS = {
    GRUOutput: "torch_ext._gru",
    LSTMOutput: "torch_ext._lstm",
    LSTMWeights: "torch_ext._lstm",
    SVDFOutput: "torch_ext._svdf",
}

for _class, _module in _STORED_AS.items():
    sys.modules[_module] = sys.modules[_class.__module__]
    # `weights_only` goes by name, so a user who allows the class would allow only its new one.
    torch.serialization.add_safe_globals([(_class, f"{_module}.{_class.__name__}")])
