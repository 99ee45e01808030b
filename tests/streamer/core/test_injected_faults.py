"""An error or a hang at each file operation and each callback of a busy engine, in turn."""

import errno
import io
import os
import random
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from chatting import Answer, prose, user, wait_for
from drives import reading_with

from dsv41_stream import Engine, StreamError
from dsv41_stream.common.folders import cache_folder
from dsv41_stream.core import request
from dsv41_stream.core.background import callbacks, threads
from dsv41_stream.expert_store import record_file
from dsv41_stream.expert_store.files import ModelFile

OPTIONS = {"context_length": 128, "contexts": 2, "threads": 1, "cache_slots": 80, "wave": 32}
SAMPLING = {"max_tokens": 2, "seed": 1, "ignore_eos": True}
OWNERS = ("prefix_cache", "warm_start", "record_file", "context_files")  # the last: save and load
CHATS_CALLBACKS = ("progress", "cancel", "processor")
NOT_FILE_OPERATIONS = {"fspath", "_path_normpath", "_path_splitroot_ex", "urandom", "getpid"}
NOT_FILE_OPERATIONS |= {"fileno", "tell", "sched_getaffinity", "getuid", "geteuid"}
preadv = os.preadv


def module_of(frame):
    return frame.f_globals["__name__"]


def is_file_operation(function):
    owner = getattr(function, "__self__", None)
    is_file = isinstance(owner, io.BufferedReader | io.BufferedWriter | io.FileIO)
    is_os = getattr(function, "__module__", None) in ("posix", "fcntl") or function is io.open
    return (is_file or is_os) and function.__name__ not in NOT_FILE_OPERATIONS


class Fault:
    """Counts the visits to each site, and fails or hangs at one of them."""

    def __init__(self, site=None, visit=0, hangs=False):
        self.visits = Counter()
        self.is_armed = False
        self.has_fired = False
        self.released = threading.Event()
        self._target = (site, visit + 1)
        self._hangs = hangs
        self._threads = {"dsv41-helper", "dsv41-record"}
        if not site:  # the survey finds that the engine thread has no site, and watching it is slow
            self._threads.add("dsv41-engine")

    def visit(self, site):
        if self.is_armed:
            self.visits[site] += 1
            if (site, self.visits[site]) == self._target:
                self.has_fired = True
                if not self._hangs:
                    raise OSError(errno.EIO, "planted")
                self.released.wait()

    def profile(self, frame, event, function):
        """Each call into `os`, or into an open file, is a site: whose, from where, and what."""
        thread = threading.current_thread().name
        if thread not in self._threads:
            sys.setprofile(None)
        elif event == "c_call" and is_file_operation(function):
            frames = [f for f, _ in traceback.walk_stack(frame) if "dsv41_stream" in module_of(f)]
            # At its very end, the engine closes the model's read-only descriptors.
            if frames[0].f_code is not ModelFile.close.__code__:
                modules = [module_of(each).rpartition(".")[2] for each in reversed(frames)]
                owner = next((name for name in modules if name in OWNERS), thread)
                self.visit(f"{owner} {frames[0].f_code.co_name} {function.__name__}")

    def read(self, *arguments):
        self.visit("model read")
        return preadv(*arguments)


def chat(engine, seed, **options):
    return Answer(engine.chat([user(prose(seed, 14))], **SAMPLING, **options)).end.tokens


def plain_chats(engine, fault, folder):
    """There are two contexts, so the first is saved, and is loaded for the last."""
    return [chat(engine, seed) for seed in (1, 2, 4, 5, 1)]


def watched_chat(engine, fault, folder):
    def cancel():
        if threading.current_thread().name.startswith("dsv41"):  # its reader asks too
            fault.visit("cancel")

    def processor(generated, logits):
        fault.visit("processor")
        return logits

    def progress(done, total):
        fault.visit("progress")

    return chat(engine, 3, cancel=cancel, progress=progress, logits_processors=[processor])


def saved_context(engine, fault, folder):
    with engine.context() as context:
        context.feed(range(10, 20))
        context.save(folder / "saved")
        context.reset()
        context.load(folder / "saved")
        return context.feed([7]).tobytes()


CALLERS = (plain_chats, watched_chat, saved_context)


def run_busy_engine(model, folder, fault, may_be_stuck=None):
    """Each caller's result or error. `may_be_stuck` is not waited for once the fault has fired."""
    folder.mkdir()
    for hot_set in cache_folder().glob("warm/*"):  # so that one is written again
        hot_set.unlink()
    files = {"state_dir": folder / "state", "telemetry": folder / "run.jsonl", "warm_start": True}

    def on_record(record):
        fault.visit("on_record")

    with ThreadPoolExecutor(len(CALLERS) + 1) as pool:
        threading.setprofile(fault.profile)
        try:
            engine = Engine.open(model, on_record=on_record, **OPTIONS, **files)
            fault.is_armed = True
            calls = {caller: pool.submit(caller, engine, fault, folder) for caller in CALLERS}
            for caller, call in calls.items():
                is_excused = caller is may_be_stuck
                wait_for(lambda: call.done() or (is_excused and fault.has_fired), 60)  # noqa: B023
            assert engine.failure is None
            pool.submit(engine.close).result(60)
            return {caller: call.exception(60) or call.result() for caller, call in calls.items()}
        finally:
            threading.setprofile(None)
            fault.released.set()


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(threads, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(callbacks, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(callbacks, "WAIT_SECONDS", 0.1)
    monkeypatch.setattr(request, "STALLED_SECONDS", 0.05)
    monkeypatch.setattr(record_file, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(threads, "JOIN_SECONDS", 0.02)


def whose(site):
    """The one caller that a fault at this site may fail."""
    if site in CHATS_CALLBACKS:
        return watched_chat
    return saved_context if site.startswith("context_files") else None


@pytest.mark.parametrize("share", ["sample", pytest.param("all", marks=pytest.mark.slow)])
def test_a_fault_costs_at_most_its_own_request(small, tmp_path, monkeypatch, share, request):
    survey = Fault()
    expected = run_busy_engine(small, tmp_path / "survey", survey)
    assert not any(isinstance(result, Exception) for result in expected.values())
    assert {site.split()[0] for site in survey.visits} == {*OWNERS, *CHATS_CALLBACKS, "on_record"}
    assert "prefix_cache load utime" in survey.visits
    request.getfixturevalue("short_limits")

    rng = random.Random(23)
    cases = [(site, hangs) for site in sorted(survey.visits) for hangs in (False, True)]
    if share == "sample":
        cases = [("processor", True), ("progress", False), *rng.sample(cases, 3)]
    missed = []
    for number, (site, hangs) in enumerate(cases):
        fault = Fault(site, rng.randrange(min(survey.visits[site], 3)), hangs)
        results = run_busy_engine(small, tmp_path / str(number), fault, whose(site))
        missed += [] if fault.has_fired else [site]
        for caller, result in results.items():
            is_victim = caller is whose(site) and isinstance(result, StreamError | OSError)
            assert is_victim or result == expected[caller], (site, hangs, caller)
    print(f"{len(cases)} cases; never reached: {missed}")
    assert len(missed) <= len(cases) // 5  # timing decides how often some sites are visited


@pytest.mark.parametrize("hangs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_fault_in_a_model_read_costs_at_most_one_request(small, tmp_path, monkeypatch, hangs):
    expected = run_busy_engine(small, tmp_path / "survey", Fault())
    monkeypatch.setattr(ModelFile, "timeout_seconds", 3)
    for visit in random.Random(23).sample(range(150), 3 if hangs else 1):
        fault = Fault("model read", visit, hangs)
        reading_with(monkeypatch, fault.read)
        results = run_busy_engine(small, tmp_path / str(visit), fault)
        wrong = [result for caller, result in results.items() if result != expected[caller]]
        assert fault.has_fired and len(wrong) <= 1
        assert all(isinstance(result, StreamError) for result in wrong)
