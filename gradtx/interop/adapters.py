"""Recognizing an optimizer from ``gradtx.optax``, without importing optax."""

from typing import Any, Protocol

from gradtx.base.aliases import OptState, Params


class Adapter(Protocol):
    """Runs one of gradtx's optimizers on a state in optax's form."""

    @property
    def transform(self) -> Any:
        """The optimizer, whose ``init`` and ``update`` use gradtx's form."""

    @property
    def pair(self) -> Any:
        """The ``init`` and ``update`` that use optax's form."""

    def imported(self, state: OptState, params: Params, base: OptState = None) -> OptState:
        """Converts to gradtx's form. Whatever optax does not keep comes from ``base``, if given."""

    def exported(self, state: OptState, params: Params) -> OptState:
        """Converts to optax's form."""


def adapter_of(tx: object) -> Adapter | None:
    """Returns ``None`` for any other optimizer, and for one whose functions were replaced."""
    functions = getattr(tx, "init", None), getattr(tx, "update", None)
    adapter = getattr(functions[1], "gradtx_adapter", None)
    return adapter if adapter is not None and tuple(adapter.pair) == functions else None


def own_form(tx: object, state: OptState, params: Params = None, base: OptState = None) -> OptState:
    """Returns a state of ``tx`` in the form in which gradtx's engine takes it."""
    return adapter.imported(state, params, base) if (adapter := adapter_of(tx)) else state


def users_form(tx: object, state: OptState, params: Params) -> OptState:
    """Undoes ``own_form``."""
    return adapter.exported(state, params) if (adapter := adapter_of(tx)) else state
