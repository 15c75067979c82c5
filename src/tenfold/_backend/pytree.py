"""Registration of classes as JAX pytrees, deferred until the program has imported JAX."""

import sys
from collections.abc import Callable
from typing import Any

_PENDING: list[tuple[type, Callable[..., Any], Callable[..., Any]]] = []


def register_pytree(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Take the arguments of `jax.tree_util.register_pytree_node`."""
    _PENDING.append((cls, flatten, unflatten))
    register_pending_pytrees()


def register_pending_pytrees() -> None:
    while _PENDING and (jax := sys.modules.get("jax")):
        jax.tree_util.register_pytree_node(*_PENDING.pop())
