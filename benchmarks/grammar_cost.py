"""What enforced output costs in time and memory. No model runs.

    python benchmarks/grammar_cost.py MODEL.gguf

Give a V4.1 file with the real vocabulary, such as `synth --tokenizer` writes. It exits with 1 if
masks add 1 ms a token or more, or if grammars take more memory than the plan has for them.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from dsv41_stream import Engine, InputError
from dsv41_stream.api.frontend import Frontend
from dsv41_stream.api.options import split_chat_options
from dsv41_stream.memory.grammars import grammar_bytes
from dsv41_stream.sampling.params import Grammar
from dsv41_stream.sampling.sampler import Sampler

MASK_TARGET_MS = 1.0
MIB = 1 << 20

PAGE = '<li><a href="/tides?day=3">High water at Brest, 14:02</a> (6.8 m)</li>\n' * 30
RECORD = {"harbour": "Brest, on the Atlantic", "kind": "high", "metres": 6.8, "code": "FR-029"}
RECORD_SCHEMA = {
    "type": "object",
    "properties": {
        "harbour": {"type": "string", "maxLength": 80},
        "kind": {"enum": ["high", "low"]},
        "metres": {"type": "number", "minimum": 0},
        "code": {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    },
    "required": list(RECORD),
    "additionalProperties": False,
}
SAVE_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def tools(strict: bool) -> list[dict[str, Any]]:
    names = ["save", *(f"tool_{i}" for i in range(30))]
    functions = [{"name": name, "parameters": SAVE_SCHEMA, "strict": strict} for name in names]
    return [{"type": "function", "function": function} for function in functions]


def mask_cases() -> dict[str, tuple[dict[str, Any], str]]:
    """Each is the options of a chat, and what the model writes."""
    records = json.dumps({"tides": [RECORD] * 20}, indent=2)
    schema = {"type": "object", "properties": {"tides": {"type": "array", "items": RECORD_SCHEMA}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "out", "schema": schema}}
    call = (
        '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="save">\n'
        f'<｜DSML｜ parameter name="text" string="true">{PAGE}</｜DSML｜ parameter>\n'
        "</｜DSML｜ invoke>\n</｜DSML｜ calls>"
    )
    return {
        "json_object": ({"response_format": {"type": "json_object"}}, records),
        "json_schema": ({"response_format": response_format}, records),
        "a call that writes HTML, 31 tools": ({"tools": tools(False)}, call),
        "the same, strict": ({"tools": tools(True)}, call),
        "text beside tools": ({"tools": tools(False)}, PAGE),
    }


def wide(number: int) -> dict[str, Any]:
    properties = {f"p{number}_{i}": {"type": "string"} for i in range(500)}
    return {"type": "object", "properties": properties}


def heavy_grammars() -> list[Grammar]:
    """The heaviest that were found, on both sides of the limits."""
    words = {"enum": [str(i) for i in range(5000)]}
    either = [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]
    pattern = r"^[\p{L}\p{N}_]{1,%d}$"
    doubling = "".join(f"A{i}: A{i + 1} A{i + 1}\n" for i in range(40))
    schemas = [
        {"type": "object", "properties": {f"o{i}": wide(i) for i in range(6)}},
        {"enum": [f"value {i}" for i in range(7000)]},
        {"properties": {f"p{i}": {"pattern": pattern % (i + 64)} for i in range(100)}},
        words | {"allOf": [words]},
        {"allOf": either},
        {"type": "string", "minLength": 4096, "maxLength": 4096},
        {"type": "string", "pattern": "^[a-z]*a[a-z]{20}$", "minLength": 2000},
    ]
    lark = Grammar("gbnf", f'start: A0\n{doubling}A40: "a"')
    return [lark, *(Grammar("json", schema) for schema in schemas)]


def sampler_for(frontend: Frontend, **options: Any) -> Sampler:
    for_prompt, params = split_chat_options({"think": "off", "seed": 0, **options})
    request = frontend.read_chat([{"role": "user", "content": "?"}], **for_prompt)
    return frontend.chat(request, params).sampler


def milliseconds(frontend: Frontend, options: dict[str, Any], tokens: list[int]) -> np.ndarray:
    """Of processor time, to sample each token greedily."""
    sampler = sampler_for(frontend, temperature=0, **options)
    logits = np.zeros(frontend.vocab_size, np.float32)
    times = []
    for token in tokens:
        logits[token] = 1
        start = time.thread_time()
        sampled = sampler.sample(logits)
        times.append(time.thread_time() - start)
        logits[token] = 0
        assert sampled == token, "the grammar forbids the script"
    return np.array(times) * 1000


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def report_memory(frontend: Frontend, room: int) -> bool:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(frontend.vocab_size, np.float32)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = memory("VmRSS")
    for grammar in heavy_grammars():
        start = time.thread_time()
        outcome = "followed"
        try:
            sampler = sampler_for(frontend, grammar=grammar)
            for _ in range(700):
                sampler.sample(logits)
        except InputError as error:
            outcome = str(error)[:110]
        sampler = None
        peak = memory("VmHWM") - before
        print(f"  {time.thread_time() - start:5.2f} s, peak {peak / MIB:4.1f} MiB: {outcome}")
    print(f"The heaviest grammars took {peak / MIB:.1f} MiB. The plan has {room / MIB:.1f}.")
    return peak <= room


def report_masks(frontend: Frontend) -> bool:
    print("Masks, ms added a token      mean  median     max")
    means = []
    for name, (options, text) in mask_cases().items():
        tokens = frontend.tokenizer.encode(text)
        added = milliseconds(frontend, options, tokens) - milliseconds(frontend, {}, tokens)
        means.append(added.mean())
        print(f"  {added.mean():30.2f} {np.median(added):7.2f} {added.max():7.2f}  {name}")
    return max(means) < MASK_TARGET_MS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model
    with Engine.open(model, context_length=4096, contexts=1, threads=1) as engine:
        frontend = engine._frontend
        frontend.tokenizer.encode("?")
        before = memory("VmRSS")
        start = time.thread_time()
        sampler_for(frontend, response_format={"type": "json_object"})
        added = (memory("VmRSS") - before) / MIB
        print(f"The first grammar: {time.thread_time() - start:.2f} s and {added:.0f} MiB, once.")
        fits = report_memory(frontend, grammar_bytes(4096, contexts=1, serving=False))
        fast = report_masks(frontend)
    return 0 if fits and fast else 1


if __name__ == "__main__":
    sys.exit(main())
