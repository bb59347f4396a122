"""A Griffe extension that gives mkdocstrings the constructors of optimizers, stages and schedules.

Their base class generates ``__init__``, so the source alone does not show it.
"""

import inspect
from typing import Any

import griffe

from gradtx.rule.value import Value, shown

_NOT_IMPORTED = "gradtx.interop.nnx", "gradtx.examples"  # They need extras.


class GeneratedConstructors(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if "__init__" in cls.members or cls.path.startswith(_NOT_IMPORTED):
            return
        if issubclass(actual := griffe.dynamic_import(cls.path), Value):
            arguments = inspect.signature(actual.__init__).parameters.values()
            parameters = griffe.Parameters(*map(_parameter, arguments))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def _parameter(argument: inspect.Parameter) -> griffe.Parameter:
    return griffe.Parameter(
        argument.name,
        annotation=inspect.formatannotation(argument.annotation).strip("'"),
        kind=griffe.ParameterKind[argument.kind.name.lower()],
        default=None if argument.default is argument.empty else shown(argument.default),
    )
