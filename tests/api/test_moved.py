import io
import zipfile

import pytest
import torch

import torch_ext


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_named_tuple_opens_under_its_released_path(weights_only, monkeypatch):
    want, file = torch_ext.GRUOutput(torch.ones(2), torch.zeros(1)), io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(torch_ext.GRUOutput, "__module__", "torch_ext._gru")
        torch.save(want, file)
    assert b"torch_ext._gru" in zipfile.ZipFile(file).read("archive/data.pkl")
    file.seek(0)
    with torch.serialization.safe_globals([torch_ext.GRUOutput]):
        got = torch.load(file, weights_only=weights_only)
    assert type(got) is torch_ext.GRUOutput
    torch.testing.assert_close(got, want)
