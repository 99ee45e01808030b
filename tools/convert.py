"""Turn a granitemoe model's safetensors (by default the demo's) into a GGUF file."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dsv41_stream.errors import InputError
from dsv41_stream.expert_store.atomic import replacing
from dsv41_stream.expert_store.files import ModelFile

from . import granite_layout
from .checkpoint import Stored, list_tensors, read_json
from .gguf_writer import Entry, block_of, write_gguf
from .granite_layout import GraniteConfig, Mapping
from .text_files import read_text

TYPES = ("Q8_0", "F16", "F32")
PIECE_WEIGHTS = 1 << 18
# llama.cpp's names for the ways of splitting text before BPE
_SPLITTERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "refact"}


def convert(
    folder: Path,
    output: Path,
    kind: str = "Q8_0",
    *,
    name: str | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> None:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. Name the folder of a granitemoe model.")
    config = _read_config(folder / "config.json")
    with contextlib.ExitStack() as files:
        stored: dict[str, Stored] = {}
        for path in sorted(folder.glob("*.safetensors")):
            if output.exists() and output.samefile(path):
                raise InputError(f"{output} is the model being converted. Name another output.")
            stored |= list_tensors(files.enter_context(contextlib.closing(ModelFile(path))))
        mappings = _checked(folder, config, stored)
        keys = granite_layout.metadata(config, name or folder.resolve().name)
        keys |= _tokenizer_keys(folder, config.vocab_size)
        keys["general.file_type"] = int(
            gguf.LlamaFileType[f"{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}"]
        )
        done = 0

        def counted(pieces: Iterator[bytes]) -> Iterator[bytes]:
            nonlocal done
            for piece in pieces:
                yield piece
                done += len(piece)
                progress(done, total)

        entries = []
        for m in mappings:
            own = "F32" if m.exact else "F16" if m.shape[-1] % block_of(kind)[0] else kind
            entries.append(Entry(m.name, m.shape, own, counted(_pieces(m, stored[m.source], own))))
        total = sum(entry.size for entry in entries)
        with replacing(output) as out:
            write_gguf(out, keys, entries)


def _pieces(mapping: Mapping, source: Stored, kind: str) -> Iterator[bytes]:
    order = np.arange(math.prod(mapping.shape[:-1])) if mapping.rows is None else mapping.rows
    step = max(1, PIECE_WEIGHTS // mapping.shape[-1])
    for at in range(0, len(order), step):
        rows = order[at : at + step]
        values = source.rows(int(rows.min()), int(rows.max()) + 1)[rows - rows.min()]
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
        value = values[field.name] = found.get(field.name, field.default)
        number = type(value) in (int, field.type) and 0 < value < 1 << 31
        if not (type(value) is bool if field.type is bool else number):
            raise InputError(f"{path} has no valid {field.name}. Download it again.")
    config = GraniteConfig(**values)
    if config.hidden_size % (2 * config.num_attention_heads):
        raise InputError(f"{path}: num_attention_heads does not divide hidden_size evenly.")
    return config


def _checked(folder: Path, config: GraniteConfig, stored: dict[str, Stored]) -> list[Mapping]:
    def invalid(what: str) -> InputError:
        return InputError(f"{folder}: {what}. Download the model's safetensors again.")

    mappings = []
    for m in granite_layout.tensors(config):
        if m.source not in stored:
            raise invalid(f"the tensor {m.source} is missing")
        if (shape := stored[m.source].shape) != m.source_shape:
            raise invalid(f"{m.source} has the shape {shape}; config.json says {m.source_shape}")
        mappings.append(m)
    if extra := stored.keys() - {m.source for m in mappings} - {"lm_head.weight"}:
        raise invalid(f"config.json has no use for the tensor {min(extra)}")
    return mappings


def _tokenizer_keys(folder: Path, vocab_size: int) -> dict[str, Any]:
    spec, settings = (read_json(folder / f"tokenizer{end}.json") for end in ("", "_config"))
    tokens = [f"[PAD{i}]" for i in range(vocab_size)]
    types = np.full(vocab_size, gguf.TokenType.UNUSED, "<i4")
    try:
        for token, i in spec["model"]["vocab"].items():
            tokens[i], types[i] = token, gguf.TokenType.NORMAL
        for added in spec["added_tokens"]:
            kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
            tokens[added["id"]], types[added["id"]] = added["content"], kind
        steps = spec["pre_tokenizer"].get("pretokenizers", [spec["pre_tokenizer"]])
        keys = {
            "model": "gpt2",
            "pre": _SPLITTERS[tuple(step["type"] for step in steps)],
            "tokens": tokens,
            "token_type": types,
            "merges": [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]],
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
    return keys | ({"tokenizer.chat_template": template} if isinstance(template, str) else {})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", help="holds config.json; default: download the demo"
    )
    parser.add_argument(
        "output", type=Path, nargs="?", help="the file to write; default: NAME-TYPE.gguf here"
    )
    parser.add_argument("-o", "--output", dest="named_output", type=Path, metavar="OUTPUT")
    parser.add_argument("--type", type=str.upper, choices=TYPES, default="Q8_0")


def run(args: argparse.Namespace) -> None:
    from . import demo
    from .options import Progress

    folder, output = args.folder, args.named_output or args.output
    if folder and not output and folder.suffix.lower() == ".gguf" and not folder.is_dir():
        folder, output = None, folder
    if not folder and not output and args.type == "Q8_0":
        print(demo.demo_model())
        return
    name = folder.resolve().name if folder else demo.NAME
    output = output or Path(f"{name}-{args.type}.gguf")
    folder = folder or demo.download()
    with Progress("Converting", "B") as progress:
        convert(folder, output, args.type, name=name, progress=progress)
    print(output)
