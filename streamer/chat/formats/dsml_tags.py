"""How a model spells the three tags of a tool call. Each follows the special token `DSML`."""

from typing import NamedTuple

DSML = "｜DSML｜"


class Tags(NamedTuple):
    block: str
    invoke: str
    parameter: str


V41_TAGS = Tags(" calls", " invoke", " parameter")
V4_TAGS = Tags("tool_calls", "invoke", "parameter")
