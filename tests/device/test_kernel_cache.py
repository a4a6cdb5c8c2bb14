"""Kernels are compiled seldom, shared between processes, and never trusted when damaged."""

import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from oracle import check_module, check_scan, machine, randn, stock, weight

import cellfuse
from benchmarks.fresh import call_in_new_process
from cellfuse.cpu.launch import kernels
from cellfuse.cpu.llvm import jit, symbols, target
from cellfuse.cpu.llvm.builder import Module
from cellfuse.device import cache

PATIENCE = 300  # seconds; only a deadlock takes this long
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@contextmanager
def counting_compilations():
    with mock.patch.object(jit, "compile_object", wraps=jit.compile_object) as compiler:
        yield compiler


def compilations_for_a_gru():
    with counting_compilations() as compiler:
        check_module(stock("GRU", 2, 3), randn(6, 4, 2), threads=1, lanes=4)
    return compiler.call_count


def compilations_for_a_new_step(size):
    """No other test has a step of this `size`, so it is in no cache."""
    with counting_compilations() as compiler, torch.no_grad():
        check_scan(lambda x, h: torch.tanh(x - h), randn(3, 2, size), randn(2, size), threads=1)
    return compiler.call_count


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_kernel_loads_only_the_routines_that_it_calls():
    w = randn(8, 8)
    with mock.patch.object(kernels, "load", wraps=kernels.load) as load, torch.no_grad():
        check_scan(lambda x, h: (x - h @ w).erf().neg(), randn(3, 4, 8), randn(4, 8), threads=1)
    routines = {
        call.args[0].split("_")[1] for call in load.call_args_list if call.args[0].startswith("cellfuse_")
    }
    assert "pack" in routines and not routines & {"collect", "along", "product3"}


def test_a_second_process_compiles_only_what_is_damaged(folder):
    def in_new_process(hash_seed):
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": hash_seed}
        return call_in_new_process(__name__, "compilations_for_a_gru", env=environment)

    compiled = in_new_process("1")
    entries = sorted(folder.iterdir(), key=os.path.getsize)
    assert compiled == len(entries) >= 2
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    assert in_new_process("2") == 1
    assert all(cache.read(entry.stem) for entry in entries)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data + b"\0", lambda data: data[:-1] + b"?"],
    ids=["empty", "cut", "extended", "changed"],
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.write("name", b"object code")
    assert cache.read("name") == b"object code"
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("name") is None


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write("first", b"object code")
    (entry,) = folder.iterdir()
    entry.rename(entry.with_stem("second"))
    assert cache.read("second") is None


def test_a_folder_that_cannot_be_made_is_done_without(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("CELLFUSE_CACHE_DIR", str(folder / "file" / "cache"))
    assert compilations_for_a_new_step(41)


@posix_only
def test_a_read_only_folder_is_done_without(folder):
    folder.chmod(0o500)
    assert compilations_for_a_new_step(43)


def test_a_failed_write_leaves_nothing_behind(folder):
    with mock.patch.object(os, "replace", side_effect=OSError("no space left")):
        assert compilations_for_a_new_step(47)
    assert not list(folder.iterdir())


@posix_only
def test_a_folder_that_anyone_can_write_to_is_not_used(folder):
    cache.write("name", b"object code")
    folder.chmod(0o777)
    assert cache.read("name") is None


def test_the_oldest_entries_go_when_the_folder_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    (folder / "notes.txt").write_bytes(bytes(5000))
    for i in range(5):
        cache.write(str(i), bytes(1000))
        os.utime(next(folder.glob(f"{i}.*")), (i, i))
    assert sorted(path.stem for path in folder.iterdir()) == ["2", "3", "4", "notes"]


@pytest.mark.parametrize("how", ["module", "scan"])
def test_any_steps_and_rows_need_only_a_few_variants(how):
    module, w = stock("RNN", 6, 6), weight(6, 6)

    def run(x):
        if how == "module":
            return module(x)
        return cellfuse.scan(lambda x, h: (x @ w + h.view(len(h), -1) @ w).sin(), x, x[0], strict=True)

    with machine(threads=1), mock.patch.object(kernels, "build", wraps=kernels.build) as build:
        for steps in (1, 2, 6, 50, 301):
            for rows in (1, 2, 3, 6, 17, 67):
                run(randn(steps, rows, 6))[0].sum().backward()
    assert 0 < build.call_count <= 2 * 3  # each has a forward and a backward kernel


def test_a_python_number_that_keeps_changing_is_not_compiled_in():
    xs, init = randn(6, 4, 7), randn(4, 7)

    def run(leak):
        check_scan(lambda x, h: leak * h + torch.tanh(x) * (1 - leak), xs, init, threads=1)

    run(0.9)
    run(0.8)  # a few round numbers, such as 0 and 1, simplify the graph and get kernels of their own
    with counting_compilations() as compiler:
        for leak in (0.7, 0.61, -0.25, 1e-3, 17.0):
            run(leak)
    assert compiler.call_count == 0


@posix_only
def test_a_new_folder_and_its_entries_are_private(folder, monkeypatch):
    monkeypatch.setenv("CELLFUSE_CACHE_DIR", str(folder / "new"))
    previous = os.umask(0)
    try:
        cache.write("name", b"object code")
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in sorted(folder.rglob("*"))] == [0o700, 0o600]


@posix_only
def test_an_entry_that_others_could_have_written_is_a_miss(folder):
    folder.chmod(0o770)
    cache.write("name", b"object code")
    assert cache.read("name") == b"object code"
    next(folder.iterdir()).chmod(0o660)
    assert cache.read("name") is None


@posix_only
def test_another_users_folder_is_not_used(folder):
    cache.write("name", b"object code")
    with mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1):
        assert cache.folder() is None


def test_an_entry_that_vanishes_does_not_stop_the_trimming(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1500)
    (folder / "gone.kernel").symlink_to(folder / "nothing")
    for name in "ab":
        cache.write(name, bytes(1000))
    assert sum(cache.read(name) is not None for name in "ab") == 1


def in_children(*functions):
    """Run each in a forked child, all at once, and return their exit codes."""
    children = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(PATIENCE)
        child.kill()
    return [child.exitcode for child in children]


forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@posix_only
@forks
@pytest.mark.parametrize("is_killed", [False, True], ids=["full disk", "killed"])
def test_a_write_that_stops_halfway_spoils_nothing(folder, monkeypatch, is_killed):
    def write_past_the_limit():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        cache.write("name", bytes(1000))

    cache.write("name", b"object code")
    assert in_children(write_past_the_limit) == [-signal.SIGXFSZ if is_killed else 0]
    assert cache.read("name") == b"object code"
    assert len(list(folder.iterdir())) == 1 + is_killed
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    cache.write("other", b"")
    assert not list(folder.iterdir())  # the remains count towards the bound


@posix_only
@forks
def test_many_processes_compiling_one_step_at_once(folder):
    with machine(threads=1):  # or torch's own operations hang in a child
        assert in_children(*[lambda: compilations_for_a_new_step(53)] * 6) == [0] * 6
    assert all(cache.read(entry.stem) for entry in folder.iterdir())
    assert compilations_for_a_new_step(53) == 0


@pytest.mark.parametrize("field", ["triple", "cpu", "features", "machine"])
def test_code_for_another_processor_is_never_loaded(folder, field):
    def load(processor):
        with (
            mock.patch.dict(kernels._loaded, clear=True),
            mock.patch.object(jit, "compile_object", return_value=repr(processor).encode()) as compiler,
            mock.patch.object(symbols, "undefined", return_value=[]),
            mock.patch.object(jit, "load", lambda code, *_: code),
        ):
            return kernels.load("routine", processor, lambda: Module(True), []), compiler.call_count

    here = target.host()
    other = here._replace(**{field: "other"})
    assert [load(processor) for processor in (here, other, here, other)] == [
        (repr(processor).encode(), count) for count in (1, 0) for processor in (here, other)
    ]


def test_a_long_sequence_of_a_hand_written_gru_costs_no_more_compiling():
    reset, update, new = (torch.nn.Linear(3 + 6, 6).double() for _ in range(3))

    def step(x, h):
        both = torch.cat([x, h], 1)
        candidate = new(torch.cat([x, reset(both).sigmoid() * h], 1)).tanh()
        return torch.lerp(candidate, h, update(both).sigmoid())

    cellfuse.scan(step, randn(10, 2, 3), randn(2, 6), strict=True)[0].sum().backward()
    with mock.patch.object(kernels, "build", wraps=kernels.build) as build:
        cellfuse.scan(step, randn(1500, 2, 3), randn(2, 6), strict=True)[0].sum().backward()
    assert build.call_count == 0


def test_every_source_file_is_part_of_the_key(tmp_path, monkeypatch):
    """Whatever folder it is in."""
    (tmp_path / "device").mkdir()
    (source := tmp_path / "any" / "folder" / "emit.py").parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "device" / "cache.py"))
    digests = set()
    for text in ("a", "b", "a"):
        source.write_text(text)
        digests.add(cache._compiler_digest.__wrapped__())
    assert len(digests) == 2
