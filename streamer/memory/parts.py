"""What a plan holds beside its slots, in bytes under the headings that `plan` prints."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from dsv41_stream.config import EngineConfig
from dsv41_stream.expert_store.readers import PAGE_CACHE_BYTES
from dsv41_stream.expert_store.rows import BATCH_BYTES, TAG_BYTES
from dsv41_stream.kv_cache.checkpoints import MAX_CHECKPOINTS, checkpoint_bytes
from dsv41_stream.runtime.backends.base import BackendSpec
from dsv41_stream.runtime.graph.batch import CHECKPOINT_SPACING
from dsv41_stream.runtime.graph.wave import SPARE_ROWS
from dsv41_stream.runtime.models.base import Model, Networks, Sizes
from dsv41_stream.runtime.weights.store import row_capacity, streamed_tables

from .grammars import grammar_bytes
from .image_limits import FILES_PART, image_parts
from .requests import request_bytes

MIB = 1 << 20
INTERPRETER_BYTES = 70 * MIB  # Python, the libraries and the server
TELEMETRY_BYTES = 4 * MIB
IMAGE_REQUEST_BYTES = 96 * MIB  # their base64, parsed and decoded
BYTES_PER_VOCABULARY_TOKEN = 740  # the tokenizer while it is built, logits and sampling
BYTES_PER_CONTEXT_TOKEN = 40  # a Python integer in a list
BYTES_PER_ROW_ID = 64  # while a wave's table rows are hashed and sorted
UNREAD_EVENT_BYTES = 4 * MIB  # of all chats together: past that, they wait for their readers
STATE_INDEX_BYTES = 8 * MIB  # the names of a state folder's files
ROW_CACHE_BYTES = 16 * MIB  # for each table: rows are cheap to read again


class Shape(NamedTuple):
    """The sizes that the planner chooses, apart from the number of slots."""

    context_length: int
    contexts: int
    wave: int
    borrowed: bool = False  # prefill uses part of the expert cache as its workspace
    image_room: int = 1  # memory for image files, in multiples of the least
    grammars: bool = True  # there is memory for constrained decoding


class Parts:
    """Counts the bytes of one model's plan, for any `Shape`."""

    def __init__(self, model: Model, config: EngineConfig, spec: BackendSpec) -> None:
        self._model = model
        self._config = config
        self._spec = spec
        self._networks: dict[Sizes, Networks] = {}

    def sizes(self, shape: Shape) -> Sizes:
        wave = max(min(shape.wave, shape.context_length, CHECKPOINT_SPACING), SPARE_ROWS)
        return Sizes(self._config.kv, shape.context_length, wave, shape.borrowed)

    def networks(self, shape: Shape) -> Networks:
        sizes = self.sizes(shape)
        if sizes not in self._networks:
            self._networks[sizes] = self._model.networks(sizes)
        return self._networks[sizes]

    def of(self, shape: Shape) -> Counter[str]:
        """Return the bytes under each heading. The slots are listed, but left at 0."""
        model = self._model
        prefill, decode = self.networks(shape)
        parts = Counter({"dense weights": model.weights.dense_bytes, "slots": 0})
        for table in streamed_tables(model):
            parts["rows"] += row_capacity(table, ROW_CACHE_BYTES) * (table.row_bytes + TAG_BYTES)
            parts["rows"] += BATCH_BYTES
        for engram in model.engrams:
            rows = prefill.sizes.wave * engram.columns
            parts["rows"] += rows * (engram.table.row_bytes + BYTES_PER_ROW_ID)

        for name, size in prefill.state.parts.items():
            parts[name] += shape.contexts * size
        parts["checkpoints"] = shape.contexts * (MAX_CHECKPOINTS + 1) * checkpoint_bytes(prefill)
        parts.update(decode.work.parts)  # with the wave's, unless that is borrowed
        parts.update(prefill.host_parts)
        parts["positions"] += shape.contexts * shape.context_length * BYTES_PER_CONTEXT_TOKEN

        parts["page cache"] = PAGE_CACHE_BYTES
        parts["process"] += INTERPRETER_BYTES + model.vocab_size * BYTES_PER_VOCABULARY_TOKEN
        parts["process"] += UNREAD_EVENT_BYTES
        if self._config.state_dir:
            parts["process"] += STATE_INDEX_BYTES
        if self._config.telemetry:
            parts["process"] += TELEMETRY_BYTES
        parts.update(self._spec.overhead)
        if self._spec.graph_bytes:
            parts["graphs"] = self._spec.graph_bytes * sum(map(bool, model.experts.counts))
        if self._config.serving:
            parts["requests"] = request_bytes(
                shape.context_length, shape.contexts, self._config.max_body, self._config.queue
            )
        if shape.grammars:
            serving = self._config.serving
            parts["grammars"] = grammar_bytes(shape.context_length, shape.contexts, serving)
        if model.encoder:
            parts.update(image_parts(model.encoder, prefill.sizes.wave, shape.contexts))
            parts[FILES_PART] *= shape.image_room
            if self._config.serving:
                parts["requests"] += IMAGE_REQUEST_BYTES
        return parts

    def beside_device(self, shape: Shape) -> int:
        """The bytes that stay in the host's memory when a discrete GPU holds the rest."""
        decode = self.networks(shape).decode
        states = shape.contexts * decode.state.size
        parts = self.of(shape)
        on_device = self._model.weights.dense_bytes + decode.work.size + states + parts["graphs"]
        return parts.total() - on_device
