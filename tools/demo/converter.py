"""Converts a `granitemoe` model, such as the demo, from safetensors to GGUF."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dsv41_stream.common.outputs import OutputKind, writing_output
from dsv41_stream.common.text_files import read_text
from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.files import ModelFile
from dsv41_stream.tools.common.gguf_writer import Entry, block_of, metadata_of, write_gguf

from . import granite_layout
from .granite_layout import GraniteConfig, TensorMapping
from .safetensors import Stored, list_tensors, read_json

TYPES = ("Q8_0", "F16", "F32")
CHUNK_WEIGHTS = 1 << 18
# llama.cpp's names for pre-tokenizers
_PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "refact"}
_INPUTS = ("*.safetensors", "config.json", "tokenizer*.json", "chat_template.jinja")
_GENERAL_KEYS = {
    f"general.{key}" for key in ("architecture", "name", "quantization_version", "file_type")
}


def convert(
    folder: Path,
    output: Path,
    kind: str = "Q8_0",
    *,
    name: str | None = None,
    force: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> None:
    """Write the model in `folder` to `output`, with matrices of the GGML type `kind`."""
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Name the folder of a granitemoe model.")
    config = _read_config(folder / "config.json")
    name = name or folder.resolve().name
    inputs = [path for pattern in _INPUTS for path in folder.glob(pattern)]
    with contextlib.ExitStack() as files:
        stored: dict[str, Stored] = {}
        for path in sorted(folder.glob("*.safetensors")):
            stored |= list_tensors(files.enter_context(contextlib.closing(ModelFile(path))))
        mappings = _checked(folder, config, stored)
        keys = granite_layout.metadata(config, name)
        keys |= _tokenizer_keys(folder, config.vocab_size)
        file_type = "ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"
        keys["general.file_type"] = int(gguf.LlamaFileType[file_type])
        done = 0

        def counted(pieces: Iterator[bytes]) -> Iterator[bytes]:
            nonlocal done
            for piece in pieces:
                yield piece
                done += len(piece)
                progress(done, total)

        entries = []
        for mapping in mappings:
            stored_as = _type_of(mapping, kind)
            pieces = counted(_pieces(mapping, stored[mapping.source], stored_as))
            entries.append(Entry(mapping.name, mapping.shape, stored_as, pieces))
        total = sum(entry.size for entry in entries)
        with writing_output(output, conversion_of(name), force=force, inputs=inputs) as out:
            write_gguf(out, keys, entries)


def conversion_of(name: str) -> OutputKind:
    """Recognizes an earlier output of `convert` for the model of this name."""

    def recognizes(path: Path) -> bool:
        keys = metadata_of(path)
        general = {key: str(value) for key, value in keys.items() if key.startswith("general.")}
        return (
            general.keys() == _GENERAL_KEYS  # other converters write more
            and general["general.architecture"] == "granitemoe"
            and general["general.name"] == name
        )

    return OutputKind(f"an earlier conversion of {name}", recognizes)


def _type_of(mapping: TensorMapping, kind: str) -> str:
    if mapping.exact:
        return "F32"
    weights_in_block, _ = block_of(kind)
    return "F16" if mapping.shape[-1] % weights_in_block else kind


def _pieces(mapping: TensorMapping, source: Stored, kind: str) -> Iterator[bytes]:
    """Yield a tensor's quantized bytes, a few rows at a time."""
    order = np.arange(math.prod(mapping.shape[:-1])) if mapping.rows is None else mapping.rows
    step = max(1, CHUNK_WEIGHTS // mapping.shape[-1])
    for at in range(0, len(order), step):
        rows = order[at : at + step]
        first = int(rows.min())
        span = source.rows(first, int(rows.max()) + 1)
        values = span[rows - first]  # [len(rows), columns]
        yield gguf.quants.quantize(values, gguf.GGMLQuantizationType[kind]).tobytes()


def _read_config(path: Path) -> GraniteConfig:
    found = read_json(path)
    if isinstance(rope := found.get("rope_parameters"), dict):  # as transformers 5 saves it
        found |= rope
    supported = {
        "model_type": "granitemoe",
        "hidden_act": "silu",
        "rope_type": "default",
        "rope_scaling": None,
    }
    for key, value in supported.items():
        if found.get(key, value) != value:
            raise InputError(f"{path} has {key} {found[key]!r}. Only {value!r} can be converted.")
    values = {}
    for field in dataclasses.fields(GraniteConfig):
        value = found.get(field.name, field.default)
        if field.type is bool:
            valid = type(value) is bool
        else:
            valid = type(value) in (int, field.type) and 0 < value < 1 << 31
        if not valid:
            raise InputError(f"{path} has no valid {field.name}. Download it again.")
        values[field.name] = value
    config = GraniteConfig(**values)
    if config.hidden_size % (2 * config.num_attention_heads):
        raise InputError(f"{path}: num_attention_heads does not divide hidden_size evenly.")
    return config


def _checked(folder: Path, config: GraniteConfig, stored: dict[str, Stored]) -> list[TensorMapping]:
    """The tensors to write. Raises InputError unless the stored ones match the config."""

    def invalid(what: str) -> InputError:
        return InputError(f"{folder}: {what}. Download the model's safetensors again.")

    mappings = []
    for mapping in granite_layout.tensors(config):
        if mapping.source not in stored:
            raise invalid(f"the tensor {mapping.source} is missing")
        shape = stored[mapping.source].shape
        wanted = mapping.source_shape
        if shape != wanted:
            raise invalid(f"{mapping.source} has the shape {shape}; config.json says {wanted}")
        mappings.append(mapping)
    if extra := stored.keys() - {mapping.source for mapping in mappings} - {"lm_head.weight"}:
        raise invalid(f"config.json has no use for the tensor {min(extra)}")
    return mappings


def _tokenizer_keys(folder: Path, vocab_size: int) -> dict[str, Any]:
    """The GGUF metadata for the folder's tokenizer and chat template."""
    spec = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json")
    tokens = [f"[PAD{i}]" for i in range(vocab_size)]
    types = np.full(vocab_size, gguf.TokenType.UNUSED, "<i4")
    try:
        for token, i in spec["model"]["vocab"].items():
            tokens[i] = token
            types[i] = gguf.TokenType.NORMAL
        for added in spec["added_tokens"]:
            kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            tokens[added["id"]] = added["content"]
            types[added["id"]] = kind
        steps = spec["pre_tokenizer"].get("pretokenizers", [spec["pre_tokenizer"]])
        merges = [
            merge if isinstance(merge, str) else " ".join(merge)
            for merge in spec["model"]["merges"]
        ]
        keys = {
            "model": "gpt2",
            "pre": _PRE_TOKENIZERS[tuple(step["type"] for step in steps)],
            "tokens": tokens,
            "token_type": types,
            "merges": merges,
            "add_bos_token": bool(settings.get("add_bos_token")),
        }
        for role in ("bos", "eos"):
            token = settings[f"{role}_token"]
            keys[f"{role}_token_id"] = tokens.index(
                token["content"] if isinstance(token, dict) else token
            )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{folder / 'tokenizer.json'} is not a byte-level BPE tokenizer for this model's "
            f"{vocab_size:,} tokens. Download it and tokenizer_config.json again."
        ) from error
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    separate = folder / "chat_template.jinja"
    template = read_text(separate) if separate.is_file() else settings.get("chat_template")
    if isinstance(template, str):
        keys["tokenizer.chat_template"] = template
    return keys
