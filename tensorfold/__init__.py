"""TensorFold: serve one language model across several ranks, exactly and fast."""

from typing import TYPE_CHECKING, Any

from tensorfold.errors import RequestError, StartError, TensorFoldError, UnavailableError

if TYPE_CHECKING:
    from tensorfold.engine.public import Engine

__all__ = ["Engine", "RequestError", "StartError", "TensorFoldError", "UnavailableError"]


def __getattr__(name: str) -> Any:
    # Every rank imports this package, and none needs the leader's half of it.
    if name == "Engine":
        from tensorfold.engine.public import Engine

        return Engine
    raise AttributeError(f"module 'tensorfold' has no attribute {name!r}")
