"""GGUF files that `synth` does not write: edited headers, and drafts in the ds4 layout."""

from dsv41_stream.tools.common.gguf_writer import Entry, write_gguf
from dsv41_stream.tools.synth import PROFILES, ds4
from dsv41_stream.tools.synth.draft import draft_tensors
from dsv41_stream.tools.synth.vocabulary import toy_vocabulary
from dsv41_stream.tools.synth.weights import payload

DS4_DRAFT_NAMES = {
    "fc.weight": "mtp.0.main_proj.weight",
    "enc.output_norm.weight": "mtp.0.main_norm.weight",
    "output_norm.weight": "mtp.2.norm.weight",
    "markov_w1.weight": "mtp.2.markov_head.embed.weight",
    "markov_w2.weight": "mtp.2.markov_head.head.weight",
    "conf_proj.weight": "mtp.2.confidence_head.proj.weight",
}


def write(path, keys, entries):
    """A key whose value is None is left out."""
    with path.open("wb") as out:
        write_gguf(out, {key: value for key, value in keys.items() if value is not None}, entries)
    return path


def edited(path, keys=None, tensors=None):
    """`small` with holes for weights. A value of None removes a key or tensor."""
    profile = PROFILES["small"]
    all_keys = ds4.metadata(profile, "small", toy_vocabulary()) | (keys or {})
    shapes = {t.name: (t.shape, t.type) for t in ds4.tensors(profile, 512)} | (tensors or {})
    entries = [Entry(name, *shape, ()) for name, shape in shapes.items() if shape]
    return write(path, all_keys, entries)


def ds4_draft_entries(profile, vocab_size, names=None):
    """The weights that `synth --draft` writes, under ds4's names."""
    names = DS4_DRAFT_NAMES | (names or {})
    entries = []
    for tensor in draft_tensors(profile, vocab_size):
        name = names.get(tensor.name, tensor.name.replace("blk.", "mtp."))
        pieces = tensor.derive() if tensor.derive else payload(tensor, profile.seed)
        entries.append(Entry(name, tensor.shape, tensor.type, pieces))
    for stage in range(3):
        name = f"mtp.{stage}.exp_probs_b_vl.bias"
        entries.append(Entry(name, (profile.draft_experts,), "F32", ()))
    return entries


def ds4_draft(path, keys=None, entries=None):
    """By default, the draft of `small`."""
    all_keys = {
        "general.architecture": "deepseek41-dspark",
        "general.alignment": 16384,
        "dspark.block_size": 5,
        "dspark.markov_rank": 32,
        "dspark.noise_token_id": 287,
        "dspark.target_layer_ids": [1, 2, 3],
        "dspark.n_routed_experts": 8,
        "dspark.num_experts_per_tok": 3,
    }
    entries = entries or ds4_draft_entries(PROFILES["small"], 512)
    return write(path, all_keys | (keys or {}), entries)
