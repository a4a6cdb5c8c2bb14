"""These tests run in Triton's interpreter or, with --gpu, on a GPU, where their tensors are then made."""

import dataclasses
import importlib.util

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]  # it exists only for Linux


@pytest.fixture(autouse=True)
def device(request):
    if not request.config.getoption("--gpu"):
        from triton.runtime.interpreter import interpreter_builder as interpreter

        # Checking every integer for overflow takes a third of the interpreter's time.
        interpreter.options = dataclasses.replace(interpreter.options, sanitize_overflow=False)
        yield torch.device("cpu")
        return
    with torch.device("cuda"):
        yield torch.device("cuda", torch.cuda.current_device())
