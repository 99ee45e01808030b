"""V4's metadata, which both GGUF layouts spell as mainline llama.cpp does."""

from dsv41_stream.errors import InputError
from dsv41_stream.runtime.gguf.files import Keys, ModelFiles
from dsv41_stream.runtime.models.deepseek_v41.config import MAINLINE_NAMES, CompressedConfig

PREFIX = "deepseek4."
FINE = 4  # the ratio whose groups overlap, and whose layers have an indexer
COARSE = 128  # the ratio whose layers attend to all their compressed rows


class V4Config(CompressedConfig):
    """Every layer with a ratio makes its own compressed rows, and reads no other's."""

    finest_ratio = FINE

    def __init__(self, files: ModelFiles) -> None:
        _refuse_early_layout(files)
        names = dict(MAINLINE_NAMES)
        if f"{PREFIX}swiglu_clamp_shexp" not in files.metadata:
            names["shared_swiglu_limit"] = names["swiglu_limit"]
        keys = Keys(files, PREFIX, names)
        super().__init__(files, keys)
        self.hashed_layers = keys.integer("hash_layer_count", 0, self.layers)
        keys.expect("embedding_length_out", self.streams * self.width)
        files.require(
            set(self.ratios) <= {0, FINE, COARSE},
            f"{keys.name('compress_ratios')} has a ratio other than 0, {FINE} and {COARSE}",
        )
        self.kv_sources = [layer for layer, ratio in enumerate(self.ratios) if ratio]
        self.index_sources = [layer for layer, ratio in enumerate(self.ratios) if ratio == FINE]


def _refuse_early_layout(files: ModelFiles) -> None:
    has_old_head = any(name.startswith("hc_head_") for name in files.tensors)
    if has_old_head or f"{PREFIX}hash_layer_count" not in files.metadata:
        sign = "has hc_head_* tensors" if has_old_head else f"lacks {PREFIX}hash_layer_count"
        raise InputError(
            f"{files.path} {sign}, so it is an early third-party conversion of V4, which is not "
            "supported. Use a file in the ds4 layout (antirez/deepseek-v4-gguf) or in mainline "
            "llama.cpp's (unsloth's DeepSeek-V4-Flash-0731-GGUF)."
        )
