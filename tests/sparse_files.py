"""Files of the published shape: a header, and a hole for the weights."""

from dataclasses import replace

from dsv41_stream.tools.common.gguf_writer import Entry, write_gguf
from dsv41_stream.tools.synth import PROFILES, draft, ds4, vision, vocabulary
from dsv41_stream.tools.synth.published_geometry import VOCABULARY


def write_model(folder, tensors=ds4.tensors):
    return _write(folder / "full.gguf", tensors, ds4.metadata)


def write_draft(folder):
    return _write(folder / "draft.gguf", draft.draft_tensors, draft.draft_metadata)


def write_encoder(folder):
    return _write(folder / "encoder.gguf", vision.encoder_tensors, vision.encoder_metadata)


def _write(path, tensors, metadata):
    toy = vocabulary.toy_vocabulary()
    more = range(len(toy.tokens), VOCABULARY)
    vocab = replace(
        toy,
        tokens=[*toy.tokens, *map(str, more)],
        types=toy.types + [1] * len(more),
        engram_map=toy.engram_map + list(more),  # so that their Engram rows differ
    )
    profile = PROFILES["full"]
    entries = [Entry(t.name, t.shape, t.type, ()) for t in tensors(profile, VOCABULARY)]
    with path.open("wb") as out:
        write_gguf(out, metadata(profile, "full", vocab), entries)
    return path
