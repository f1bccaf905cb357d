"""Tells a tool who is calling and whether they may."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentauth._api import *  # noqa: F403
else:
    # Loaded on first use, so that `agentauth --help` does not pay for the whole library.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            api = import_module("agentauth._api")
            globals().update({each: getattr(api, each) for each in [*api.__all__, "__all__"]})
        if name not in globals():
            raise AttributeError(f"module 'agentauth' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
