"""A user's own classes, which the stored pickles name. They never change."""

import torch

from torch_ext import nn


class Scaled(nn.GRU):
    def __init__(self):
        super().__init__(3, 4, zoneout=0.1)
        self.scale = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, input):
        return self.scale * super().forward(input)[0], input


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(3, 5)
        self.lstm = torch.nn.LSTM(5, 4, 2, dropout=0.5, proj_size=3)
        self.rest = torch.nn.ModuleList([torch.nn.RNN(3, 4), nn.SVDF(4, 3, 2, rank=2)])
        self.cell = torch.nn.GRUCell(3, 2)

    def forward(self, input):
        output = self.lstm(self.first(input))[0]
        for layer in self.rest:
            output = layer(output)[0]
        return self.cell(output[-1]), output


def negated(module, args, results):
    return -results[0], results[1]
