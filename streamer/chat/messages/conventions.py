"""Where DeepSeek's models want different things made of the same request."""

from typing import NamedTuple


class Conventions(NamedTuple):
    """The defaults are V4.1's. They serve models that have none of their own, too."""

    recipe_model: str = "DeepSeek-V4.1-Flash"  # its name in deepseek-recipe
    # A system message can stand in the middle of a conversation, and bring in deferred tools.
    late_system: bool = True
    namespace_separator: str = "::"  # in a tool's full name
    describes_namespaces: bool = True  # before each tool's own description


V41_CONVENTIONS = Conventions()
V4_CONVENTIONS = Conventions(
    "DeepSeek-V4-Pro", late_system=False, namespace_separator="__", describes_namespaces=False
)
