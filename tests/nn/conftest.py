from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _on_the_backends_device(backend, torch, monkeypatch):
    # By default cuDNN convolves float32 in TF32, with three correct digits.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with torch.device(backend.device):
        yield
