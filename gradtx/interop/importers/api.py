"""Saving and loading optimizers: ``to_config``, ``from_config`` and ``load_config``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from gradtx.base.aliases import OptState, Schedule, TransformationLike
from gradtx.base.paths import join
from gradtx.combinators.chain import chain
from gradtx.combinators.lazy import lazy
from gradtx.config import files, reading, registry, writing
from gradtx.config.validation import check_size, error_location
from gradtx.core.foreign import as_member, as_transform
from gradtx.interop import containers
from gradtx.interop.adapters import own_form
from gradtx.interop.importers import idle_rows, layouts
from gradtx.interop.importers.dialects import DIALECTS, keras2
from gradtx.interop.importers.dialects.base import NOTHING, Surroundings
from gradtx.interop.importers.run_file import finding, tools
from gradtx.interop.importers.run_file.document import as_location, new_branches, overridden
from gradtx.interop.importers.run_file.settings import Settings
from gradtx.rule.fields import as_count, as_flag
from gradtx.rule.secret import Secret
from gradtx.state.hyperparams import with_live_values
from gradtx.transforms.noise import SeedOrKey, as_key


class ConfigLike(Protocol):
    """A dict, or a container of OmegaConf or ml_collections, which need not be a ``Mapping``."""

    def __getitem__(self, key: str, /) -> object: ...


def to_config(
    tx: TransformationLike | Schedule, state: OptState = None, *, dialect: str = "gradtx"
) -> dict[str, Any]:
    """Converts an optimizer or a schedule to plain data for ``json.dump``.

    Save the config beside a checkpoint, and ``from_config`` rebuilds an equal optimizer from it.
    A config holds names and numbers, and no code. Your own rules, dataclasses and functions can be
    saved once you have passed them to ``register``. Lambdas and optax's transformations cannot.
    The key of a private optimizer is left out.

    Args:
        tx: The optimizer, stage, wrapper or schedule to save.
        state: A state of ``tx``. If given, the config has the values that ``set_hyperparams`` has
            set in that state. The state itself is not saved.
        dialect: The framework whose format to write: ``"gradtx"``, ``"torch"``, ``"keras"``,
            ``"tensorflow"``, ``"tfjs"``, ``"bigdl"`` or ``"deepspeed"``. Only an optimizer that the
            framework reproduces on dense gradients can be written in its format.

    Returns:
        ``{"class_name": ..., "config": {...}}``. gradtx's own format also has ``"format_version"``.

    Raises:
        TypeError: If a part of ``tx`` cannot be saved. The message says which part.
        ValueError: If the framework has no exact equivalent. The message names the stage or the
            argument that differs.

    Examples:
        >>> import gradtx
        >>> tx = gradtx.sgd(0.1, momentum=0.9)
        >>> config = gradtx.to_config(tx)
        >>> config["class_name"], config["config"]
        ('sgd', {'learning_rate': 0.1, 'momentum': 0.9})
        >>> gradtx.from_config(config) == tx
        True

        Write the arguments of the equivalent ``torch.optim`` class:

        >>> config = gradtx.to_config(gradtx.adamw(1e-3), dialect="torch")
        >>> config["class_name"], config["config"]["betas"]
        ('AdamW', [0.9, 0.999])
    """
    dialect = _resolve_dialect(dialect)
    if state is not None:
        tx = with_live_values(as_member(tx, "to_config: tx"), own_form(tx, state))
    if dialect != "gradtx":
        return DIALECTS[dialect].write(as_member(tx, "to_config: tx"))
    if isinstance(tx, type) or not (callable(tx) and registry.name_of(type(tx))):
        tx = as_member(tx, "to_config: tx")
    config = {reading.VERSION_KEY: reading.VERSION, **writing.encode(tx, "")}
    keyed = reading.with_key(config, Secret(0))
    reloaded = reading.read(keyed)
    if not (reloaded == tx if keyed == config else _same_but_for_keys(reloaded, tx)):
        raise TypeError(
            f"to_config cannot save {tx!r}, which would come back as {reloaded!r}. The fields of a "
            "class of your own must be numbers, strings, tuples, dicts or registered values."
        )
    return config


def from_config(
    config: ConfigLike,
    dialect: str = "gradtx",
    *,
    catch_up: bool = False,
    key: SeedOrKey | None = None,
) -> Any:
    """Builds the optimizer or schedule that a config describes.

    Use it to restore the result of ``to_config``, or to port an optimizer from another framework.
    Class and function names are looked up in a fixed table, which ``register`` extends. Nothing in
    the config is imported or evaluated.

    Args:
        config: ``{"class_name": ..., "config": {...}}``, or an optimizer as Hydra, torchtune,
            Lightning, mmengine or DeepSpeed writes it. Omitted keys take their defaults, numbers
            may be strings, and class names may be in any letter case. The containers of OmegaConf
            and ml_collections may replace dicts and lists.
        dialect: The framework that wrote the config: ``"gradtx"``, ``"torch"``, ``"keras"``,
            ``"tensorflow"``, ``"tfjs"``, ``"bigdl"`` or ``"deepspeed"``. The result computes the
            same updates as that framework. Use ``"gradtx"`` for optax's names too.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. Of
            the imports that would be ``lazy``, only SparseAdam then stays so. An optimizer that
            cannot catch up gets ``densify()``, with a warning.
        key: The secret key of a private optimizer, which ``to_config`` does not save. It replaces
            any key that the config holds.

    Returns:
        The optimizer or schedule. Another framework's optimizer becomes a ``chain``, inside
        ``lazy`` if that framework leaves untouched rows alone.

    Raises:
        TypeError: If ``config`` is not a mapping, or a value has the wrong type.
        ValueError: If a class or a key is unknown, or a value is invalid or not supported.

    Examples:
        >>> import gradtx
        >>> gradtx.from_config({"class_name": "adamw", "config": {"learning_rate": "3e-4"}})
        adamw(learning_rate=0.0003)

        Port ``torch.optim.SGD(params, lr=0.01, momentum=0.9)``:

        >>> config = {"class_name": "SGD", "config": {"lr": 0.01, "momentum": 0.9}}
        >>> gradtx.from_config(config, dialect="torch")
        chain(sgd(learning_rate=0.01, momentum=0.9))
    """
    dialect = _resolve_dialect(dialect)
    envelope, is_known = _as_envelope(config, dialect, None, key)
    return _read(envelope, dialect, as_flag(catch_up, "catch_up"), is_known)


def load_config(
    path: str | os.PathLike[str],
    dialect: str = "gradtx",
    *,
    at: str | None = None,
    steps_per_epoch: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    catch_up: bool = False,
    key: SeedOrKey | None = None,
) -> Any:
    """Builds the optimizer that a JSON, TOML or YAML file describes.

    The file may hold just the optimizer, as ``{"class_name": ..., "config": {...}}``. It may also
    be a TensorFlow.js ``model.json``, a Keras model's config, or the config of a Hydra, torchtune,
    Lightning, mmengine or DeepSpeed run. The result then takes the steps of that run, with its
    scheduler, clipping and gradient accumulation. If the file does not determine those steps, the
    error lists each setting at fault, and the call that goes on. No code is imported or evaluated.

    Args:
        path: The file. Its suffix gives the format: ``.json``, ``.toml``, ``.yaml`` or ``.yml``.
            YAML needs the ``yaml`` extra.
        dialect: The framework that wrote the config: ``"gradtx"``, ``"torch"``, ``"keras"``,
            ``"tensorflow"``, ``"tfjs"``, ``"bigdl"`` or ``"deepspeed"``. The result computes the
            same updates as that framework. Use ``"gradtx"`` for optax's names too.
        at: The keys that lead to the optimizer, joined by slashes, as in ``"model/optimizer"``.
            Only that block is imported, without the settings around it.
        steps_per_epoch: The number of optimizer steps in an epoch, for a scheduler that counts
            epochs. It is 1 if the run steps the scheduler after every optimizer step.
        overrides: New values for the file's settings, by slash-joined path, such as
            ``{"gradient_clipping": 1.0}``. ``None`` removes a setting.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. Of
            the imports that would be ``lazy``, only SparseAdam then stays so. An optimizer that
            cannot catch up gets ``densify()``, with a warning.
        key: The secret key of a private optimizer, which ``to_config`` does not save. It replaces
            any key that the config holds.

    Returns:
        The optimizer, or the schedule if the file holds only a schedule.

    Raises:
        TypeError: If a value has the wrong type.
        ValueError: If the file cannot be parsed, has an unknown class or key, or exceeds 4 MB or 64
            levels of nesting once YAML aliases are expanded. Also if it has several optimizers,
            or settings that affect training and cannot be imported, unless ``at`` leaves them out.

    Examples:
        Read the PyTorch optimizer out of a Hydra config:

        >>> import json, pathlib, tempfile, gradtx
        >>> run = {"lr": 0.01, "optimizer": {"_target_": "torch.optim.SGD", "lr": "${lr}"}}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "run.json")
        ...     _ = path.write_text(json.dumps(run))
        ...     print(gradtx.load_config(path, dialect="torch"))
        chain(sgd(learning_rate=0.01))
    """
    dialect, catch_up = _resolve_dialect(dialect), as_flag(catch_up, "catch_up")
    block = () if at is None else as_location(at, "at")
    if steps_per_epoch is not None:
        steps_per_epoch = as_count(steps_per_epoch, "steps_per_epoch")
    with error_location(os.fspath(path)):
        check_size(original := files.parse(Path(path)))
        document = overridden(original, overrides := {} if overrides is None else overrides)
        location = finding.find_optimizer(document, block)
        settings = Settings(document, block, location, steps_per_epoch)
        if dialect == "deepspeed":
            tools.check_no_auto(settings)
        with error_location(join(location)):
            node = settings.take(location)
            node = {"class_name": node} if isinstance(node, str) and location else node
            config, is_known = _as_envelope(node, dialect, finding.dialect_at(location), key)
            if dialect == "keras" and (version := finding.keras_version(document, location)):
                config = keras2.with_version(config, version)
            _read(config, dialect, False, is_known)  # The optimizer's own mistakes come first.
        around = tools.read_surroundings(settings, dialect, config)
        for unread in (x for x in new_branches(original, overrides) if not settings.is_taken(x)):
            raise ValueError(f"overrides has {join(unread)!r}, and the file has nothing there.")
        return _read_in_dialect(config, dialect, catch_up, around)


def _same_but_for_keys(a: object, b: object) -> bool:
    return writing.encode(a, "") == writing.encode(b, "")


def _as_mapping(config: object) -> Mapping[str, Any]:
    check_size(config)
    if not isinstance(config := containers.plain(config), Mapping):
        advice = " To read a file, use load_config." * isinstance(config, str | os.PathLike)
        raise TypeError(
            'a config must be a dict {"class_name": ..., "config": {...}}, got '
            f"{repr(config)[:80]}.{advice}"
        )
    check_size(config)
    return config


def _as_envelope(
    node: object, dialect: str, source_dialect: str | None, key: SeedOrKey | None
) -> tuple[Mapping[str, Any], bool]:
    """Converts a config in any tool's layout, and returns whether it is known to be in ``dialect``.

    ``source_dialect`` is the dialect implied by where the config was found in its file, if any.
    """
    config = _as_mapping(node)
    if found := layouts.class_node(config):
        if (source_dialect := source_dialect or found.dialect) not in (None, dialect):
            raise ValueError(
                f"this is a {source_dialect} optimizer. Pass dialect={source_dialect!r}."
            )
        config = layouts.to_envelope(found)
    if key is not None:
        config, without = reading.with_key(config, Secret(as_key(key, "key"))), config
        if config == without:
            raise ValueError("key is given, but the config has no private optimizer. Leave it out.")
    return config, source_dialect is not None


def _read(config: Mapping[str, Any], dialect: str, catch_up: bool, is_known: bool) -> Any:
    """Reads an envelope, and suggests another dialect if that fails."""
    try:
        return _read_in_dialect(config, dialect, catch_up)
    except (TypeError, ValueError) as error:
        alternatives = [x for x in ("gradtx", *DIALECTS) if _is_readable(config, x)]
        if is_known or not alternatives:
            raise
        choices = " or ".join(f"dialect={x!r}" for x in alternatives)
        raise type(error)(f"{error} If another framework wrote it, pass {choices}.") from None


def _read_in_dialect(
    config: Mapping[str, Any], dialect: str, catch_up: bool, around: Surroundings = NOTHING
) -> Any:
    if dialect != "gradtx":
        return DIALECTS[dialect].read(config, catch_up, around)
    tx = reading.read(config)
    if not catch_up:
        return tx
    tx = tx.wrapped if isinstance(tx, lazy) else tx
    transforms = (
        tx.transforms if isinstance(tx, chain) else [as_transform(tx, "with catch_up, a config")]
    )
    new = idle_rows.with_catch_up_or_densify(transforms, type(tx).__name__)
    return chain(*new) if isinstance(tx, chain) or len(new) != 1 else new[0]


def _is_readable(config: Mapping[str, Any], dialect: str) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return _read_in_dialect(config, dialect, False) is not None
    return False


def _resolve_dialect(name: object) -> str:
    return registry.look_up(name, ["gradtx", *DIALECTS], "unknown dialect")
