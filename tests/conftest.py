"""Runs every test that asks for `backend` once per array library."""

import json
import shlex

import pytest
from backends import ALL_NAMES, NAMES, load
from hypothesis import HealthCheck, settings

from tenfold._backend import set_host_offload
from tenfold._cli import main

# Tests on these backends run twice: as shipped, where small work goes to NumPy, and without that.
OFFLOADING_NAMES, OFFLOAD_SUFFIX = ("torch", "torch-cuda", "cupy"), "+offload"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=600)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=ALL_NAMES, help="default: all of them")
    parser.addoption("--backend-tests-only", action="store_true", help="skip those that take none")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--backend-tests-only"):
        items[:] = [
            item
            for item in items
            if "any_backend" in item.fixturenames
            and isinstance(item.callspec.params["any_backend"], str)
        ]


def pytest_generate_tests(metafunc):
    if "any_backend" in metafunc.fixturenames:
        supported = NAMES if "backend" in metafunc.fixturenames else ALL_NAMES
        selected = metafunc.config.getoption("--backend") or ALL_NAMES
        names = [name for name in selected if name in supported]
        if not metafunc.definition.get_closest_marker("without_host_offload"):
            names += [name + OFFLOAD_SUFFIX for name in names if name in OFFLOADING_NAMES]
        metafunc.parametrize("any_backend", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def any_backend(request):
    """Each backend, including those without float64."""
    return load(request.param.removesuffix(OFFLOAD_SUFFIX))


@pytest.fixture(scope="session")
def backend(any_backend):
    """Each backend that has float64."""
    return any_backend


@pytest.fixture(autouse=True)
def _set_host_offload(request):
    """Test inputs are small, so only with offload off do they run a library's own operations."""
    name = getattr(getattr(request.node, "callspec", None), "params", {}).get("any_backend")
    with set_host_offload(name not in ALL_NAMES or name == "simulated-gpu"):
        yield


@pytest.fixture
def torch(backend):
    if not backend.name.startswith("torch"):
        pytest.skip("needs PyTorch's autograd")
    return backend.xp


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `tenfold` in an empty directory: its JSON report, or with `fails` its message."""
    monkeypatch.chdir(tmp_path)

    def run(line, fails=False, text=False):
        status = main([*shlex.split(line), *([] if text else ["--json"])])
        out, err = capsys.readouterr()
        assert status == (2 if fails else 0), err
        if fails:
            assert not out
            assert err.count("\n") == 1
        return err if fails else out if text else json.loads(out)

    return run
