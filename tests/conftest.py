import pytest
import torch
from cuda_host.host import ON_HOST

from torch_ext import _library as library


def pytest_report_header():
    dots = ", ".join(library.dot_products()) or "none"
    return [f"torch_ext CPU kernels: {library.INSTRUCTION_SET}", f"CPU dot products: {dots}"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def cuda_device(device):
    """A GPU, or the host while it stands in for one."""
    if device.type == "cpu" and not ON_HOST:
        pytest.skip("test_backends.py runs this")
    return device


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
