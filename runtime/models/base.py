"""The interfaces of an architecture: all that the runners and the memory planner know of one.

A `Model` is a validated file. A `Network` is a model with its buffers laid out, and yields the
forward pass as operations. `DraftModel` and `DraftNetwork` are the same for a draft model, and
`encoder.py` has those of an image encoder.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv41_stream.common.types import Floats
from dsv41_stream.engram.tables import Engram, RowTable
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.expert_store.memory import round_up
from dsv41_stream.expert_store.prefetch import MIN_PREFETCH_ROWS, layers_ahead
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.gguf.header import Tensor
from dsv41_stream.runtime.gguf.tensors import Weights
from dsv41_stream.runtime.graph.batch import MAX_DECODE_ROWS, Segment
from dsv41_stream.runtime.graph.device import Device
from dsv41_stream.runtime.graph.ops import (
    HostOp,
    Logits,
    Matmul,
    NeedExperts,
    Op,
    PrefetchExperts,
    Route,
    RoutedFfn,
)
from dsv41_stream.runtime.graph.views import BLOCKS, DType, Layout, Space, View, cache_row_bytes
from dsv41_stream.runtime.graph.wave import SPARE_ROWS, Ranges, Tile, Wave

from .encoder import Encoder, EncoderNetwork

KV_FORMATS = ("native", "q8_0", "f16", "f32")
MAX_TILE = 256
MAX_HEAD_DIM = 1024
LOGIT_ROWS = MAX_DECODE_ROWS

Steps = Iterator[Op | HostOp]  # a forward pass, or part of one


class Sizes(NamedTuple):
    """What a network's buffers are sized for."""

    kv: str  # one of KV_FORMATS
    context_length: int
    wave: int  # the most tokens in one step
    borrowed: bool = False  # the workspace is the start of the slot arena


class Networks(NamedTuple):
    """A network for each phase, over one KV layout. Decoding goes on while a prefill is paused."""

    prefill: Network
    decode: Network


class Router(NamedTuple):
    """The weights with which a layer chooses its experts."""

    norm: View  # of its input
    weight: View  # [experts, hidden]
    bias: View
    scale: float  # what a token's weights sum to


@dataclass(frozen=True)
class Cache:
    """One buffer of a context's KV cache. With a `window`, it is a ring of the latest rows."""

    view: View
    window: int | None
    for_draft: bool = False  # only the draft reads it, so a wrong row costs only speed


@dataclass(frozen=True)
class Rope:
    """RoPE settings. Position `p` gets the angles of position `p - lag`."""

    frequencies: tuple[float, ...]
    lag: int = 0

    def angles(self, positions: NDArray[np.int64]) -> Floats:
        """[positions, 2 * frequencies]: the cosines, then the sines."""
        lagged = (positions - self.lag).astype(np.float32)
        radians = np.outer(lagged, np.array(self.frequencies, np.float32)).astype(np.float64)
        return np.concatenate([np.cos(radians), np.sin(radians)], axis=1, dtype=np.float32)


def rope_frequencies(channels: int, theta: float) -> Floats:
    """The inverse frequency of each pair of channels, [channels / 2]."""
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    return np.float32(1) / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)


class Model(ABC):
    """A validated GGUF: its geometry, and where each tensor is. It loads no weights."""

    architecture: str  # `general.architecture` in its GGUF
    draft_architectures: Sequence[str] = ()  # the same key in its draft's file
    encoder_architectures: Sequence[str] = ()  # and in its image encoder's
    revision: str | None = None  # for an architecture whose releases compute differently
    notices: Sequence[str] = ()  # what the user should hear about the files
    files: ModelFiles
    weights: Weights
    experts: ExpertFiles
    vocab_size: int
    width: int  # the hidden size
    max_context: int
    embedding: RowTable
    tied_embedding: View | None = None  # resident anyway, as the output matrix
    output_norm: View
    output: View
    logit_scale = 1.0
    engrams: Sequence[Engram] = ()
    # For each of the first layers, if they are hashed: every token's experts, [vocab, top_k].
    expert_tables: Sequence[Tensor] = ()
    draft: DraftModel | None = None
    encoder: Encoder | None = None  # for images
    takes_images = False  # it has the router bias for image positions
    tail_window = 0  # `tail="bounded"`: how many of a prompt's last positions the late layers run

    @abstractmethod
    def __init__(self, files: ModelFiles, revision: str = "auto", dense: str = "file") -> None:
        """Check the header, and place the tensors. Raises InputError for a file that is unfit."""

    def add_draft(self, files: ModelFiles) -> None:
        """Set `draft`, and add its tensors to `weights` and `experts`."""
        raise InputError(
            f"{self.files.path} is a {self.architecture} model, which takes no draft file. "
            "Use `copy` as its draft."
        )

    def add_encoder(self, files: ModelFiles) -> None:
        """Set `encoder`, and add its tensors to `weights`."""
        raise InputError(
            f"{self.files.path} is a {self.architecture} model, which takes no images. "
            "Omit --vision."
        )

    def bound_tail(self) -> None:  # noqa: B027
        """Turn on `tail="bounded"`. It does nothing where every layer keeps a full KV cache."""

    @abstractmethod
    def network(self, sizes: Sizes, beside: Network | None = None) -> Network:
        """Lay out the workspace and the KV cache. See `Network` for `beside`."""

    def networks(self, sizes: Sizes) -> Networks:
        prefill = self.network(sizes)
        decode_sizes = sizes._replace(wave=MAX_DECODE_ROWS, borrowed=False)
        decode = self.network(decode_sizes, beside=prefill)
        if self.encoder:
            decode.encoder = self.encoder.network(decode.work)
        return Networks(prefill, decode)

    def close(self) -> None:
        self.files.close()
        for companion in (self.draft, self.encoder):
            if companion:
                companion.files.close()


class DraftModel(Model):
    """A small model that guesses a block of tokens from its target's hidden states."""

    taps: Sequence[int]  # the target's layers whose inputs it reads
    block: int  # tokens guessed in one pass


class Network(ABC):
    """A model with its workspace and KV cache laid out as views. It holds no memory.

    A network made `beside` another shares that one's KV cache. Its workspace comes after the
    other's, unless the other's is borrowed from the expert slots.
    """

    host_parts: Mapping[str, int] = {}  # other bytes for the plan, under its headings
    # Workspace buffers whose rows are not the wave's. A pipeline stage sends them on whole.
    packed_buffers: Sequence[str] = ()
    rope_channels = 0  # of a head, which an FP8_ROPE cache keeps as bfloat16
    # Only the decode network has these two.
    draft: DraftNetwork | None = None
    encoder: EncoderNetwork | None = None

    def __init__(self, model: Model, sizes: Sizes, beside: Network | None = None) -> None:
        self.model = model
        self.sizes = sizes
        self.tile = min(sizes.wave, MAX_TILE)
        self.work: Layout = Layout(Space.SLOTS if sizes.borrowed else Space.WORK)
        if beside and beside.work.space is self.work.space:
            self.work = beside.work
        self.state: Layout = beside.state if beside else Layout(Space.STATE)
        self.caches: list[Cache] = []
        self.ropes: dict[Rope, View] = {}
        self._beside = beside

        add = self.work.add
        wave = sizes.wave
        top_k = model.experts.per_token
        num_experts = model.experts.counts[0]
        self.x = add(wave, model.width)  # [wave, hidden]: a sublayer's normed input
        self.router_logits = add(self.tile, num_experts)  # [tile, experts]
        self.expert_ids = add(wave, top_k, DType.I32)  # [wave, top_k]
        # These two follow it, so that a decode step reads all three in one copy.
        self.predicted_ids = add(wave, top_k, DType.I32)  # [wave, top_k]
        self.predicted_weights = add(self.tile, top_k)  # [tile, top_k]
        self.route_weights = add(wave, top_k)  # [wave, top_k]
        self.hashed_ids = {  # by layer, [wave, top_k]: the runner fills them at each step
            layer: add(wave, top_k, DType.I32) for layer in range(len(model.expert_tables))
        }
        self.route_outputs = add(wave * top_k, model.width)  # [wave * top_k, hidden]
        self.slot_of = add(1, num_experts, DType.I32)  # [1, experts]
        self.logits = add(min(wave, LOGIT_ROWS), model.vocab_size)  # [a few rows, vocab]

    @abstractmethod
    def inputs(self, tile: Tile, embedded: Floats) -> Iterator[tuple[View, Floats]]:
        """The buffers to fill for these tokens before the first layer, each with its values."""

    @abstractmethod
    def tails(self) -> list[int | None]:
        """For each layer, how many positions before the first wanted logits it must run.

        None means all of them. A layer with only a sliding window can skip most of a prompt.
        """

    @abstractmethod
    def attend_and_route(self, number: int, wave: Wave) -> Steps:
        """A layer up to its router: it sets `x`, `expert_ids` and `route_weights`."""

    @abstractmethod
    def experts(self, number: int, ranges: Ranges) -> Steps:
        """The rest of the layer: its experts, and adding their output to the residual."""

    @abstractmethod
    def router(self, number: int) -> Router: ...

    @abstractmethod
    def normed(self, rows: Tile, norm: View) -> Op:
        """The operation that norms the residual of these rows into `x`."""

    def forward(self, wave: Wave, layers: range | None = None) -> Steps:
        """The forward pass through `layers`, or all. Logits follow the last layer, if included."""
        every_layer = range(len(wave.rows) - 1)
        layers = every_layer if layers is None else layers
        if not layers:  # a pipeline stage that only embeds, or passes rows on
            return
        predicted = layers.start
        if not wave.guesses_routes:
            yield from self.predict_routes(predicted, wave, from_x=False)
            while predicted + 1 in layers and predicted + 1 in self.hashed_ids:
                predicted += 1
                yield from self.predict_routes(predicted, wave, from_x=False)
        for done, number in enumerate(layers):
            yield from self.attend_and_route(number, wave)
            while predicted + 1 in layers:
                row_count = sum(rows.size for rows in wave.rows[predicted + 2])
                if predicted + 1 - number > layers_ahead(wave.size, row_count, done):
                    break
                predicted += 1
                yield from self.predict_routes(predicted, wave, from_x=True)
            if ranges := wave.rows[number + 1]:
                yield from self.experts(number, ranges)
        if every_layer[-1] in layers:
            for rows in wave.rows[-1]:
                yield from self.read_out(rows)
                yield from self.project(rows)

    def read_out(self, rows: Tile) -> Steps:
        """From the last layer's residual to the output matmul's input, in `x`."""
        yield self.normed(rows, self.model.output_norm)

    def predict_routes(self, number: int, wave: Wave, from_x: bool) -> Steps:
        """Guess a later layer's experts for prefetching, by running its router early.

        Its input is `x` as the current layer left it, or else the normed residual.
        """
        ranges = wave.rows[number + 1]
        if sum(rows.size for rows in ranges) < MIN_PREFETCH_ROWS and not wave.guesses_routes:
            return
        if number in self.hashed_ids:  # no guess is needed
            if not wave.guesses_routes:  # the runner reads a decode step's before it starts
                yield PrefetchExperts(number, self.hashed_ids[number], ranges)
            return
        router = self.router(number)
        for rows in ranges:
            for tile in rows.split(self.tile):
                if not from_x:
                    yield self.normed(tile, router.norm)
                logits = tile.scratch(self.router_logits)
                weights = tile.scratch(self.predicted_weights)
                yield Matmul(logits, tile.of(self.x), router.weight)
                expert_ids = tile.of(self.predicted_ids)
                yield Route(expert_ids, weights, logits, router.bias, router.scale)
        yield PrefetchExperts(number, self.predicted_ids, ranges, self.predicted_weights)

    def for_wave(self, rows: int) -> Network:
        """A network that borrows only what `rows` tokens need. Its KV layout is the same."""
        wave = round_up(rows, self.tile)
        if not self.sizes.borrowed or wave >= self.sizes.wave:
            return self
        return self.model.network(self.sizes._replace(wave=wave))

    def fits(self, segments: Sequence[Segment]) -> bool:
        """Whether `packed_buffers` have room for these prompts in one wave. One always fits."""
        return True

    def whole_wave(self, size: int) -> Wave:
        return Wave.whole(size, len(self.tails()))

    def angles(self, rope: Rope) -> View:
        """The buffer of this RoPE's cosines and sines, which the runner fills at each step."""
        if rope not in self.ropes:
            width = 2 * len(rope.frequencies)
            self.ropes[rope] = self.work.add(self.sizes.wave, width, part="positions")
        return self.ropes[rope]

    def window_cache(
        self, part: str, dtype: DType, width: int, window: int, for_draft: bool = False
    ) -> View:
        """Add a sliding-window cache. It has a spare tile: rows are written before they attend."""
        rows = window + SPARE_ROWS + max(self.tile, MAX_DECODE_ROWS)
        view = self._cache_view(part, dtype, width, rows)
        self.caches.append(Cache(view, window, for_draft))
        return view

    def full_cache(self, part: str, dtype: DType, width: int, ratio: int = 1) -> View:
        """Add a cache with one row for each `ratio` positions of the whole context."""
        rows = max(self.sizes.context_length // ratio, 1)
        view = self._cache_view(part, dtype, width, rows)._replace(ratio=ratio)
        self.caches.append(Cache(view, window=None))
        return view

    def _cache_view(self, part: str, dtype: DType, width: int, rows: int) -> View:
        if self._beside:
            return self._beside.caches[len(self.caches)].view
        self.check_packs(dtype, width)
        stride = cache_row_bytes(dtype, width, self.rope_channels)
        return self.state.add(rows, width, dtype, part, stride)

    def check_packs(self, dtype: DType, width: int) -> None:
        if width % BLOCKS[dtype][0]:
            raise InputError(
                f"The {self.sizes.kv} cache packs runs of 32 values, and this model's heads have "
                f"{width}. Use the f16 or f32 cache."
            )

    def routes_of(self, rows: Tile) -> View:
        """[rows * top_k, hidden]: what each of a token's experts gave."""
        top_k = self.model.experts.per_token
        return self.route_outputs.span(rows.at * top_k, rows.size * top_k)

    def routed_experts(self, ranges: Ranges, weights: Sequence[View], limit: float) -> NeedExperts:
        """Run the routed experts from `x` to `route_outputs`. Each is read once for all ranges."""
        gate, up, down = weights
        ffns = []
        for rows in ranges:
            out = self.routes_of(rows)
            hidden = rows.of(self.x)
            expert_ids = rows.of(self.expert_ids)
            ffns.append(RoutedFfn(out, hidden, expert_ids, self.slot_of, gate, up, down, limit))
        return NeedExperts(tuple(ffns))

    def project(self, rows: Tile) -> Steps:
        """The output matmul: logits of the normed rows in `x`."""
        for tile in rows.split(LOGIT_ROWS):
            logits = tile.scratch(self.logits)
            yield Matmul(logits, tile.of(self.x), self.model.output)
            yield Logits(logits, tile.at)


class Block(NamedTuple):
    """A draft's guess at the next tokens of one context."""

    tokens: list[int]  # [block]
    confidence: Floats  # [block], before the sigmoid
    logits: list[Floats]  # [block], each [vocab]


class DraftNetwork(Network):
    """A draft's pass over one block for each of a few contexts. It changes no KV cache.

    A block starts with its context's newest token, the anchor, and is bound to the position
    before that one. `forward` runs first, and then `guess`.
    """

    model: DraftModel
    max_blocks: int  # in one pass

    @abstractmethod
    def prepare(self, device: Device) -> None:
        """Write the workspace's constants, once."""

    @abstractmethod
    def input_ids(self, anchor: int) -> list[int]:
        """The tokens that the pass takes for one block."""

    @abstractmethod
    def head(self, num_blocks: int, slot: int) -> list[Op]:
        """The operations that `guess` runs for this slot of each block."""

    @abstractmethod
    def guess(
        self, device: Device, anchors: list[int], heads: Sequence[Callable[[], None]]
    ) -> list[Block]:
        """Turn the pass's output into one block for each anchor. `heads` run `head`, by slot."""
