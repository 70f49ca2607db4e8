"""One model that trains through all five operators."""

import pytest
import torch

import torch_ext
from torch_ext import nn, reference
from torch_ext.cells.operator import BIDIRECTIONAL, FORWARD


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.svdf = nn.SVDF(5, 6, memory_size=3, rank=2)
        self.lstm = nn.LSTM(6, 4, bidirectional=True)
        self.gru = nn.GRU(8, 7)
        self.initial = torch.nn.Parameter(torch.randn(1, 1, 7))

    def forward(self, x, mask):
        nested = torch_ext.nested_tensor_from_tensor_mask(x, mask)
        initial = torch_ext.broadcast_to(self.initial, [-1, x.shape[0], -1])
        hidden = self.lstm(self.svdf(nested)[0])[0]
        return torch_ext.unmask(self.gru(hidden, initial)[0], mask)

    def plain(self, x, mask):
        offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))
        layout = (None, offsets, None, None, False)
        values = reference.svdf(x[mask], [*self.svdf.parameters()], [None], *layout, 2, None)[0]
        options = (BIDIRECTIONAL, False, None, 0.0, 0.0, 0.0)
        weights = [*self.lstm.parameters()]
        values = reference.lstm(values.relu(), weights, [None, None], *layout, *options)[0]
        initial = self.initial.expand(1, len(x), 7)
        options = (FORWARD, False, True, True, None, 0.0)
        values = reference.gru(values, [*self.gru.parameters()], [initial], *layout, *options)[0]
        return reference.mask_unpack(values, mask, offsets, None, None)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_trains_with_the_reference_gradients(compiled, device, fresh_compiler):
    model = Model().to(device)
    run = torch.compile(model, fullgraph=True) if compiled else model
    x = torch.randn(4, 9, 5, device=device, requires_grad=True)
    mask = torch.rand(4, 9, device=device) < 0.7
    mask[2] = False
    variables = [x, *model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(5):
        want = torch.autograd.grad((model.plain(x, mask) - 0.3).square().mean(), variables)
        loss = (run(x, mask) - 0.3).square().mean()
        x.grad = None
        optimizer.zero_grad()
        loss.backward()
        torch.testing.assert_close(tuple(variable.grad for variable in variables), want)
        optimizer.step()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True)
