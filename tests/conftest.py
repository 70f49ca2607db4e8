import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.cuda])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # torch.nn serves as an oracle


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
