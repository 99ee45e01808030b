"""A published model's geometry without its file, and the GPU work that it makes."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv41_stream.errors import StreamError
from dsv41_stream.runtime.graph import ops
from dsv41_stream.runtime.graph.views import WEIGHT_DTYPES, DType, Space, View, row_bytes
from dsv41_stream.runtime.models.base import KV_FORMATS, MAX_TILE, Model, Sizes
from dsv41_stream.runtime.models.registry import open_model
from dsv41_stream.tools.common.gguf_writer import Entry, write_gguf

from . import ds4, v4, vocabulary
from .profiles import PROFILES

if TYPE_CHECKING:
    from dsv41_stream.runtime.backends.gpu.workload import Workload

VOCABULARY = 129280
CONTEXT = 131072


def write_hollow(path: Path, name: str) -> Path:
    """A profile's header with the published vocabulary's size, and a hole for its weights."""
    toy = vocabulary.toy_vocabulary()
    more = range(len(toy.tokens), VOCABULARY)
    vocab = replace(
        toy,
        tokens=[*toy.tokens, *map(str, more)],
        types=toy.types + [1] * len(more),
        engram_map=toy.engram_map + [0] * len(more),
    )
    profile = PROFILES[name]
    layout = v4 if profile.is_v4 else ds4
    entries = [Entry(t.name, t.shape, t.type, ()) for t in layout.tensors(profile, VOCABULARY)]
    with path.open("wb") as out:
        write_gguf(out, layout.metadata(profile, name, vocab), entries)
    return path


@contextmanager
def published_model(name: str = "full") -> Iterator[Model]:
    """From a temporary file. `name` is a profile's."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            path = write_hollow(Path(folder, "published.gguf"), name)
        except OSError as error:
            raise StreamError(
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder that takes "
                "large sparse files."
            ) from error
        yield stack.enter_context(closing(open_model(path)))


def workload(
    name: str = "full",
    *,
    decoding: Sequence[bool] = (True, False),
    everything: bool = False,
    rows: int | None = None,
    kv: str = KV_FORMATS[0],
) -> Workload:
    """A published file as it usually runs, or also in every cache format and weight type."""
    from dsv41_stream.runtime.backends.gpu.workload import ProgramOps, Workload

    with published_model(name) as model:
        formats = KV_FORMATS if everything else (kv,)
        networks = [model.network(Sizes(each, CONTEXT, MAX_TILE)) for each in formats]
        load = Workload.of(networks, rows)
    programs = [ProgramOps(list(map(_at_start, s.ops)), s.decoding) for s in load.programs]
    if everything:
        for phase in (True, False):
            firsts = {type(s.ops[0]): s.ops[0] for s in programs if s.decoding == phase}
            others = _in_every_type(firsts[ops.RoutedFfn], firsts[ops.Ffn])
            programs += [ProgramOps([op], phase) for op in others]
    return load._replace(programs=[s for s in programs if s.decoding in decoding])


def _at_start(op: Any) -> Any:
    """Its weights at offset 0, since a timing bench has room for only a few matrices."""
    dense = {
        name: view._replace(offset=0)
        for name, view in op._asdict().items()
        if isinstance(view, View) and view.space is Space.DENSE
    }
    return op._replace(**dense)


def _retyped(view: View, dtype: DType) -> View:
    return view._replace(dtype=dtype, stride=row_bytes(dtype, view.cols))


def _in_every_type(routed: Any, shared: Any) -> Iterator[ops.Op]:
    """The matmuls in other weight types, and the operation that V4.1 has only fused."""
    for dtype in WEIGHT_DTYPES:
        gate, up, down = (_retyped(view, dtype) for view in (routed.gate, routed.up, routed.down))
        yield routed._replace(gate=gate, up=up, down=down)
        square = _retyped(shared.gate, dtype)._replace(rows=shared.out.cols)
        yield ops.Matmul(shared.out, shared.x, square)
    yield ops.Accumulate(shared.out, shared.x)
