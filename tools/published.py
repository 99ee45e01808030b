"""Which of the published models runs when none is named."""

import os
from pathlib import Path

from dsv41_stream.common.published import (
    PUBLISHED,
    is_pulled,
    partial_path,
    pulled_path,
    why_not_pulled,
)


def pulled_model(unfinished: bool = False) -> Path | None:
    """The model that runs when none is named. `unfinished` also accepts a partial download."""
    models = [file for file in PUBLISHED.values() if file.role == "model"]
    paths = [pulled_path(model) for model in models if is_pulled(model)]
    if unfinished:
        paths += [partial_path(pulled_path(model)) for model in models if not model.later_shards]
    return next((path for path in paths if os.path.isfile(path)), None)


def how_to_get_a_model() -> str:
    """Advice for a user who has no pulled model that can run."""
    for name, published in PUBLISHED.items():
        if published.role == "model" and (problem := why_not_pulled(name)):
            return problem
    return "For V4.1, run `dsv41-stream pull q2`, or name its GGUF file."
