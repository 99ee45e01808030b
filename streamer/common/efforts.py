"""The words for how hard the model reasons. Flags, `think` and every HTTP API take all of them."""

from typing import Literal

Effort = Literal["low", "high", "xhigh", "max"]

EFFORTS: dict[str, Effort | None] = {  # None: it does not reason
    "off": None,
    "none": None,
    "false": None,
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "on": "high",
    "true": "high",
    "xhigh": "xhigh",
    "ultra": "max",
    "max": "max",
}
