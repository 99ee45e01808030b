"""The memory plan, and the host that it must fit."""
