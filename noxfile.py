"""Every check that the project runs. `nox -l` lists them."""

import os
import shutil
import sys

import nox

# uv installs each package once and links it into every environment.
nox.options.default_venv_backend = "uv|venv"
nox.options.reuse_venv = "yes"

# Test processes run side by side, so each gets one thread.
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Installed only so that tests can pass their objects to tenfold.
DATA_LIBRARIES = ["pandas", "polars"]
# Each backend's environment, beyond the test extra. Only NumPy's runs the tests that take no
# backend, and the files and clusters; only PyTorch's run the network layers.
BACKEND_REQUIREMENTS = {
    "numpy": ["-e", ".[io,plot,dask]", *DATA_LIBRARIES],
    "strict": ["array-api-strict"],
    "simulated-gpu": ["array-api-strict"],
    "no-float64": ["array-api-strict"],
    "jax": ["-e", ".[jax]"],
    "torch": ["-e", ".[transformers]"],
    "torch-cuda": ["-e", ".[transformers]"],
    "cupy": ["-e", f".[cuda{os.environ.get('TENFOLD_CUDA', '12')}]"],
}


def run_pytest(session, *arguments):
    session.run("pytest", "-q", "-n", "auto", *arguments, env=ONE_THREAD)


def run_asv(session, *arguments):
    session.install("-e", ".", "asv", "virtualenv")
    with session.chdir("asv_bench"):
        session.run("asv", "machine", "--yes", silent=True)
        session.run("asv", *arguments)


@nox.session
def lint(session):
    session.install("-e", ".", "ruff", "mypy", "import-linter", "types-tqdm", "types-psutil")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
@nox.parametrize("backend", [nox.param(name, id=name) for name in BACKEND_REQUIREMENTS])
def tests(session, backend):
    if backend in ("torch-cuda", "cupy") and not shutil.which("nvidia-smi"):
        session.skip("this machine has no CUDA GPU")
    session.install("-e", ".[test]", *BACKEND_REQUIREMENTS[backend])
    selection = [] if backend == "numpy" else ["--backend-tests-only"]
    run_pytest(session, "--backend", backend, *selection, *session.posargs)


@nox.session(python="3.15")
def newest(session):
    """Run the NumPy tests on the newest Python, for which h5py has no wheel."""
    if sys.version_info >= (3, 15):
        session.skip("tests(numpy) runs on this version")
    tests(session, "numpy")


@nox.session
def docs(session):
    """Run the code in the docstrings and the manual, and build the site."""
    session.install("-e", ".[test,io,plot,docs,transformers]", *DATA_LIBRARIES)
    # The adapters import their libraries, and have no examples.
    run_pytest(session, "--doctest-modules", "src", "docs", "--ignore=src/tenfold/_backend")
    session.run("sphinx-build", "-q", "-W", "docs", "build/site")


@nox.session
def asv(session):
    """Run each tracked benchmark once, to show that it works."""
    run_asv(session, "run", "--python=same", "--quick", "--dry-run", "--show-stderr")


@nox.session(default=False)
def compare(session):
    """`nox -s compare -- OLD NEW` fails if a benchmark is a quarter worse at the second commit."""
    python = f"--python={sys.version_info.major}.{sys.version_info.minor}"
    commits = session.posargs or ["HEAD~1", "HEAD"]
    run_asv(session, "continuous", "--factor=1.25", python, *commits)
