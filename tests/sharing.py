"""Helpers for the tests of shared waves, on any backend and any number of machines."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from chatting import wait_for

from dsv41_stream.core.job import Command


def ids(seed, count):
    return random.Random(seed).choices(range(3, 250), k=count)


PROMPTS = [
    ([], ids(0, 230), {"checkpoints": [101, 40]}),
    (ids(1, 37), ids(2, 1), {}),
    (ids(3, 5), ids(4, 21), {"all_logits": True}),
    (ids(5, 30), ids(6, 150), {"checkpoints": [77]}),
]


def together(engine, calls):
    """The calls' results or errors. Their jobs all reach the engine between two steps, in order."""
    is_held, all_posted = threading.Event(), threading.Event()
    engine._thread.post(Command(lambda _: (is_held.set(), all_posted.wait(60))))
    assert is_held.wait(60)
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = []
        for call in calls:
            queued = engine._thread._inbox.qsize()
            futures.append(pool.submit(call))
            wait_for(lambda queued=queued: engine._thread._inbox.qsize() > queued)
        all_posted.set()
        return [future.exception() or future.result() for future in futures]


class Waves:
    """An `on_record` that keeps the number of segments in each prefill step."""

    def __init__(self):
        self.sizes = []

    def __call__(self, record):
        if record["type"] == "step" and record["phase"] == "prefill":
            self.sizes.append(len(record["segments"]))


def assert_a_shared_wave_equals_each_alone(engine, waves, prompts):
    """`prompts` are (tokens fed before, tokens, options). Later steps check the caches too."""

    def prepared(number):
        before, tokens, options = prompts[number]
        context = engine.context()
        if before:
            context.feed(before)
        return context, lambda: context.feed(tokens, **options)

    def afterwards(context, options):
        with context:
            logits = [context.feed([7, 8])]
            for length in options.get("checkpoints", ()):
                logits.append(np.array(context.reusable(length)))
                context.rewind(length)
                logits.append(context.feed([9]))
            return logits

    contexts, feeds = zip(*map(prepared, range(len(prompts))), strict=True)
    shared = together(engine, feeds)
    later = [afterwards(c, options) for c, (*_, options) in zip(contexts, prompts, strict=True)]
    assert max(waves.sizes) == len(prompts)
    for number, (*_, options) in enumerate(prompts):
        context, feed = prepared(number)
        expected = [feed(), *afterwards(context, options)]
        for got, want in zip([shared[number], *later[number]], expected, strict=True):
            np.testing.assert_array_equal(got, want, f"prompt {number}")
