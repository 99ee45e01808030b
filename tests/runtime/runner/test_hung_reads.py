"""Reads that hang or fail in the kernel. As a program, this file runs the cases under the shim."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import hanging_reads
import numpy as np
import pytest

from dsv41_stream import Cancelled, Engine, ReadError
from dsv41_stream.expert_store.files import ModelFile
from dsv41_stream.expert_store.mirrors import MirrorFile

OPTIONS = {"backend": "cpu", "threads": 1, "context_length": 256, "cache_slots": 24}
PROMPT = [5, 80, 17, 200, 33]
ALL = 10**6


@pytest.mark.slow
def test_a_hung_or_failed_read_costs_only_its_own_step(small, narrow_granite, tmp_path):
    shim = hanging_reads.build(tmp_path)
    environment = os.environ | {
        "LD_PRELOAD": str(shim),
        "PYTHONPATH": str(Path(hanging_reads.__file__).parent),
    }
    command = [sys.executable, __file__, shim, small, narrow_granite, tmp_path]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr


def spoil(path, hangs=0, errors=0):
    DRIVE.spoil(ctypes.c_long(os.stat(path).st_ino), hangs, errors)


def generate(context, count=12, **options):
    return list(context.generate(max_tokens=count, seed=1, ignore_eos=True, **options))


def fed(engine):
    context = engine.context()
    context.feed(PROMPT)
    return context


def answer(engine):
    context = fed(engine)
    tokens = generate(context)
    logits = context.feed([7])
    context.close()
    return tokens, logits.tobytes()


def check_slots(engine):
    engine._core.loaded.store.experts.check_invariants()


def a_slow_or_failed_read_in_c_is_taken_over(model, expected):
    with Engine.open(model, **OPTIONS) as engine:
        for hangs, errors in [(1, 0), (0, 1), (2, 2)]:
            context = fed(engine)
            spoil(model, hangs, errors)
            timer = threading.Timer(0.25, DRIVE.release)
            timer.start()
            assert generate(context) == expected[0]
            timer.join()
            context.close()
            check_slots(engine)


def a_hung_read_fails_and_its_slot_is_not_reused(model, expected):
    with Engine.open(model, **OPTIONS) as engine:
        context = fed(engine)
        spoil(model, hangs=1)
        with pytest.raises(ReadError, match=f"{model.name}: a read got no answer in 1 s"):
            generate(context)
        assert "got no answer" in engine._core.loaded.reader.problem()
        assert answer(engine) == expected

        DRIVE.release()  # the old read now writes to its memory
        while engine._core.loaded.reader.problem():
            time.sleep(0.01)
        assert answer(engine) == expected
        check_slots(engine)


def cancel_and_close_do_not_wait(model, expected):
    engine = Engine.open(model, **OPTIONS)
    context = fed(engine)
    spoil(model, hangs=ALL)
    cancel = threading.Event()
    threading.Timer(0.3, cancel.set).start()
    with pytest.raises(Cancelled):
        generate(context, cancel=cancel)
    engine.close()  # it would never return: the reads have no time limit here
    DRIVE.release()


def a_hung_mirror_is_dropped(model, expected):
    mirror = shutil.copy(model, FOLDER / "mirror.gguf")
    with Engine.open(model, mirrors=[mirror], **OPTIONS) as engine:
        reader = engine._core.loaded.reader
        reader.mirrors.drives[1].speed *= 1000  # so that it gets the reads
        spoil(mirror, hangs=6)
        assert answer(engine) == expected
        assert len(reader.mirrors.drives) == 1 and reader.problem() is None
        DRIVE.release()
        assert answer(engine) == expected
        check_slots(engine)


if __name__ == "__main__":
    DRIVE = ctypes.CDLL(sys.argv[1])
    FOLDER = Path(sys.argv[4])
    MirrorFile.timeout_seconds = 0.3
    for path in map(Path, sys.argv[2:4]):  # the first also reads Engram and embedding rows
        ModelFile.timeout_seconds = np.inf
        with Engine.open(path, **OPTIONS) as reference:
            right = answer(reference)
        a_slow_or_failed_read_in_c_is_taken_over(path, right)
        cancel_and_close_do_not_wait(path, right)
        a_hung_mirror_is_dropped(path, right)
        ModelFile.timeout_seconds = 1
        a_hung_read_fails_and_its_slot_is_not_reused(path, right)
