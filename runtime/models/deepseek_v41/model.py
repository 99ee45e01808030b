"""A V4.1 file, and the draft and image encoder that can be added to it."""

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.arena import ExpertFiles
from dsv41_stream.runtime.gguf.files import ModelFiles
from dsv41_stream.runtime.gguf.tensors import Weights
from dsv41_stream.runtime.models.base import Network, Sizes

from .config import Config
from .draft import DSpark, TargetNetwork
from .draft_config import DRAFT_ARCHITECTURES
from .forward import V41Layers
from .revisions import SEPTEMBER, SOURCE_COMMITS, marked_revision
from .tensors import Layer, engrams
from .vision.config import DS4_ARCHITECTURE, MMPROJ_ARCHITECTURE
from .vision.encoder import ImageEncoder


class V41(V41Layers):
    architecture = "deepseek41"
    draft_architectures = DRAFT_ARCHITECTURES
    encoder_architectures = (DS4_ARCHITECTURE, MMPROJ_ARCHITECTURE)
    draft: DSpark | None = None

    def __init__(self, files: ModelFiles, revision: str = "auto", dense: str = "file") -> None:
        config = Config(files)
        weights = Weights(files, dense_format=dense)
        if revision not in ("auto", *SOURCE_COMMITS):
            raise InputError(
                f"{files.path} is a V4.1 model, and {revision} is a revision of V4. "
                f"Omit --revision, or give {' or '.join(SOURCE_COMMITS)}."
            )
        self.files = files
        self.config = config
        self.weights = weights
        self.known_revision = marked_revision(files) if revision == "auto" else revision
        self.revision = self.known_revision or SEPTEMBER
        self.check_attention_rounding()
        self.vocab_size = config.vocab_size
        self.width = config.width
        self.max_context = config.max_context

        self.embedding = weights.table("token_embd", config.vocab_size, config.width)
        self.layers = [Layer(weights, config, number) for number in range(config.layers)]
        self.output_norm = weights.vector("output_norm", config.width)
        self.output = weights.matrix("output", config.vocab_size, config.width)
        self.engrams = engrams(weights, config)
        self.takes_images = all(layer.image_router_bias.rows for layer in self.layers)
        self.experts = ExpertFiles(weights.expert_tensors, config.experts, config.routes)
        weights.finish()

    def bound_tail(self) -> None:
        self.tail_window = self.config.window

    def add_draft(self, files: ModelFiles) -> None:
        self.draft = DSpark(files, self)
        self.weights = self.draft.weights
        self.experts += self.draft.experts
        self.notices = (*self.notices, *files.notices)
        mark = marked_revision(files)
        if mark and self.known_revision and mark != self.known_revision:
            self.notices = (
                *self.notices,
                f"{files.path} is the draft of revision {mark}, and the model is revision "
                f"{self.revision}. The answers are the same, but few guesses will be right. "
                "Use the model's own draft.",
            )

    def add_encoder(self, files: ModelFiles) -> None:
        self.encoder = encoder = ImageEncoder(files, self)
        self.weights = encoder.weights
        self.notices = (*self.notices, *files.notices)

    def network(self, sizes: Sizes, beside: Network | None = None) -> Network:
        if self.draft:
            return TargetNetwork(self, self.draft, sizes, beside)
        return super().network(sizes, beside)
