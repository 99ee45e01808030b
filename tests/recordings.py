"""What the telemetry tests share: a varied run, and ways to read what it recorded."""

import io
import json
import random
from pathlib import Path

import zstandard

from dsv41_stream.tools.telemetry.reading import read
from dsv41_stream.tools.telemetry.replay import layout_of, replay

SAMPLES = Path(__file__).parent / "samples"
OPTIONS = {"context_length": 128, "backend": "cpu", "threads": 1}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 200), k=count)


def generate(context, count, seed=0):
    return list(context.generate(max_tokens=count, seed=seed, ignore_eos=True))


def converse(engine):
    """Two contexts in turn, with long and short prompts."""
    with engine.context() as first, engine.context() as second:
        first.feed(tokens(40))
        answer = generate(first, 8)
        second.feed(tokens(5, 1))
        answer += generate(second, 8) + generate(first, 4)
        first.feed(tokens(12, 2))
        return answer + generate(first, 6)


def records(path, kind=None):
    data = path.read_bytes()
    if path.suffix == ".zst":
        frames = zstandard.ZstdDecompressor().stream_reader(
            io.BytesIO(data), read_across_frames=True
        )
        data = frames.read()
    return [r for r in map(json.loads, data.splitlines()) if kind in (None, r["type"])]


def counted(engine):
    return engine.stats().expert_hits, engine.stats().expert_misses


def replayed(path, slots=None, policy=None):
    recording = read(path)
    layout = layout_of(recording, slots or recording.layout.slots)
    tally = replay(recording, layout, policy or recording.policy)
    return tally.hits, tally.misses
