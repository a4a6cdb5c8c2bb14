"""Set-up shared by every test: a private kernel cache, a fixed seed and an unchanged thread count."""

import os
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("oracle")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on a GPU, not in Triton's interpreter")


def pytest_configure(config):
    """Keep the run's kernels out of the user's cache, unless a folder was chosen."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported
    os.environ.setdefault("CELLFUSE_TIME_LAYOUTS", "0")  # so that a test gets the same kernels on every run
    if "CELLFUSE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="cellfuse-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["CELLFUSE_CACHE_DIR"] = folder.name


@pytest.fixture(autouse=True)
def validated_distributions():
    """Validation is torch's default, which `torch.compile` turns off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def isolate_torch():
    """Make each test's data, threads and grad mode independent of the tests that ran before it."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    torch.set_grad_enabled(True)


@pytest.fixture(autouse=True)
def fuse_every_step(monkeypatch):
    """At the sizes of tests the Cell classes would all run torch's code, which needs no testing here."""
    for name in ("MIN_USUAL_WORK", "MIN_TRAINING_WORK", "MIN_TRAINING_ROWS", "MIN_ROWS", "MIN_WORK"):
        monkeypatch.setattr(f"cellfuse.nn.cell.{name}", 1)


@pytest.fixture(autouse=True)
def fuse_small_loops(monkeypatch):
    """Likewise, `fuse` would leave most loops of the tests in Python. Gives the usual threshold."""
    from cellfuse.loops import driver  # only once `pytest_configure` has set the environment

    usual = driver._MIN_WORK
    monkeypatch.setattr(driver, "_MIN_WORK", 0)
    return usual
