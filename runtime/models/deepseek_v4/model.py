"""A V4 file, and what cannot be added to it."""

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.gguf.tensors import Weights

from .config import V4Config
from .forward import V4Layers
from .tensors import Head, V4Layer

CURRENT = "current"  # Flash 0731 and Pro 0813
PREVIEW = "preview"  # earlier weights, prompted otherwise. No key tells the two apart


class V4(V4Layers):
    architecture = "deepseek4"

    def __init__(self, files: ModelFiles, revision: str = "auto", dense: str = "file") -> None:
        config = V4Config(files)
        weights = Weights(files, dense_format=dense)
        if revision not in ("auto", CURRENT, PREVIEW):
            raise InputError(
                f"{files.path} is a V4 model, and {revision} is a revision of V4.1. "
                f"Omit --revision, or give {PREVIEW} for V4's first weights."
            )
        self.files = files
        self.config = config
        self.weights = weights
        self.revision = CURRENT if revision == "auto" else revision
        self.vocab_size = config.vocab_size
        self.width = config.width
        self.max_context = config.max_context

        self.embedding = weights.table("token_embd", config.vocab_size, config.width)
        layers = [V4Layer(weights, config, number) for number in range(config.layers)]
        self.layers = [*layers]
        self.expert_tables = [layer.expert_table for layer in layers[: config.hashed_layers]]
        self.head = Head(weights, config)
        self.output_norm = self.head.norm
        self.output = weights.matrix("output", config.vocab_size, config.width)
        self.experts = ExpertFiles(weights.expert_tensors, config.experts, config.routes)
        weights.finish()

    def bound_tail(self) -> None:
        raise InputError(
            f"{self.files.path} is a V4 model, whose last layer compresses too, so "
            "tail=bounded has nothing to skip. Omit --tail."
        )

    def add_draft(self, files: ModelFiles) -> None:
        raise InputError(
            f"{self.files.path} is a V4 model. V4's own draft files, MTP and DSpark, are not "
            "supported, and V4.1's do not fit it. Use `copy` as its draft."
        )
