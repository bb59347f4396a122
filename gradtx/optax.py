"""optax's namespace, with gradtx's optimizers inside optax's own types.

``from gradtx import optax`` takes the place of ``import optax``. It needs the ``optax`` extra.
"""

import importlib.util as _util
import sys as _sys
import typing as _typing

if _typing.TYPE_CHECKING:
    from optax import *  # noqa: F403

    def __getattr__(name: str) -> _typing.Any:
        """optax's ``__all__`` leaves out its submodules and some other names."""

elif _util.find_spec("optax") is None:
    raise ModuleNotFoundError(
        "gradtx.optax needs optax: pip install 'gradtx[optax]'.", name="optax"
    )
else:
    from gradtx.interop.optax import namespace as _namespace

    _namespace.fill(_sys.modules[__name__])
