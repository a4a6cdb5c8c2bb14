"""The package installs from a wheel and from a git URL, and compiles kernels with no C compiler."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

USER_PROGRAM = """
import shutil, torch, cellfuse

assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "ld"]))
torch.manual_seed(0)
xs = torch.randn(6, 2, 3, dtype=torch.float64, requires_grad=True)
weight = torch.randn(3, 3, dtype=torch.float64)

def step(x, h):
    return torch.tanh(x + h @ weight)

def with_gradient(ys):
    return ys, torch.autograd.grad(ys.sum(), xs)

init = xs.new_zeros(2, 3)
compiled, _ = cellfuse.scan(step, xs, init, strict=True)
plain, _ = cellfuse.scan(step, xs, init, backend="torch")
torch.testing.assert_close(with_gradient(compiled), with_gradient(plain))

ours, theirs = cellfuse.LSTM(3, 5, strict=True).double(), torch.nn.LSTM(3, 5).double()
ours.load_state_dict(theirs.state_dict())
torch.testing.assert_close(with_gradient(ours(xs)[0]), with_gradient(theirs(xs)[0]))
print(cellfuse.__file__)
"""


def run(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


def install_and_use(requirement, folder):
    site, cache = folder / "site", folder / "cache"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, requirement)
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    env |= {"PATH": str(site / "bin"), "PYTHONPATH": str(site), "CELLFUSE_CACHE_DIR": str(cache)}
    assert Path(run(sys.executable, "-c", USER_PROGRAM, cwd=folder, env=env)).is_relative_to(site)
    assert any(path.is_file() for path in cache.rglob("*")), "no kernel was compiled"
    assert "--hidden-size" in run(site / "bin" / "cellfuse", "bench", "--help", cwd=folder, env=env)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, because setuptools leaves files behind and picks up stale ones."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    (built,) = (source / "dist").iterdir()
    return built


def test_the_wheel_is_pure_python_and_complete(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    modules = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == modules | {"cellfuse/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_installs_from_a_wheel(wheel, tmp_path):
    install_and_use(wheel, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_installs_from_a_git_url(tmp_path):
    """This sees the last commit, so it also catches a module that was never added."""
    install_and_use(f"git+{ROOT.as_uri()}", tmp_path)
