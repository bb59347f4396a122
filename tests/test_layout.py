import ast
import graphlib
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import gradtx

PACKAGE = Path(gradtx.__file__).parent
# Each may import those before it.
LAYERS = """
    base sparse rule storage engine backends catch_up core schedules transforms line_search
    combinators optimizers contrib state tree_utils tree interop.rules config interop.importers
    interop.optax training train_state interop.nnx nnx testing __init__ interop.optax.namespace
    optax examples
""".split()  # noqa: SIM905


def layer_of(module):
    """The files directly in interop/ are as free to import as those of base/."""
    name = module.removeprefix("gradtx").strip(".")
    found = [x for x in LAYERS if f"{name}.".startswith(f"{x}.")]
    return (
        LAYERS.index(found[-1])
        if found
        else 0
        if name.startswith("interop")
        else LAYERS.index("__init__")
    )


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_those_above_it_and_only_public_jax():
    for file in PACKAGE.rglob("*.py"):
        for name in imports(file):
            package = name.partition(".")[0]
            assert package != "gradtx" or layer_of(name) <= layer_of(module_of(file)), (file, name)
            assert (
                package not in ("optax", "flax")
                or package == file.stem
                or "interop" in file.parts
                or file.stem == "nnx"
            )
            assert "._src" not in name, file


def module_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def test_no_files_import_each_other_in_a_circle_not_even_for_type_checking():
    files = {module_of(file): file for file in PACKAGE.rglob("*.py")}
    graph = {
        module: {x if x in files else x.rpartition(".")[0] for x in imports(file)} & files.keys()
        for module, file in files.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("gradtx.engine.leaf_step") < order.index("gradtx.core.rule")


def test_few_modules_stand_loose_and_few_files_outside_catch_up_import_it():
    assert len(list(PACKAGE.glob("*.py"))) <= 6
    outside = (file for file in PACKAGE.rglob("*.py") if file.parent.name != "catch_up")
    users = [x for x in outside if any(name.startswith("gradtx.catch_up") for name in imports(x))]
    assert 0 < len(users) <= 12, users


def entered(fn):
    """The package's files that ``fn`` enters, and how many of its frames end in a rule's apply."""
    files, depths = set(), [0]

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            files.add(frame.f_code.co_filename)
            if frame.f_code.co_qualname == "scale_by_adam.apply":
                stack = [x.f_code.co_filename for x, _ in traceback.walk_stack(frame)]
                depths.append(sum(x.startswith(str(PACKAGE)) for x in stack))

    sys.setprofile(watch)
    try:
        fn()
    finally:
        sys.setprofile(None)
    return files, max(depths)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.make_jaxpr], ids=["eager", "jit"])
def test_a_dense_adam_update_enters_at_most_25_files_and_10_frames(wrap):
    tx, params = gradtx.adam(0.1), {"w": jnp.ones((41, 3)), "b": jnp.ones(41)}
    state = tx.init(params)
    files, depth = entered(lambda: wrap(tx.update)(params, state, params))
    assert len(files) <= 25, files
    assert 0 < depth <= 10


def test_apply_is_as_near_where_the_leaves_share_a_trace():
    tx, params = gradtx.adam(0.1), [jnp.ones(20_000)] * 3
    state = tx.init(params)
    assert 0 < entered(lambda: jax.make_jaxpr(tx.update)(params, state))[1] <= 10


def test_one_file_holds_what_depends_on_jaxs_version_and_extension_points():
    pattern = re.compile(r"jax\.core|jax\.extend|jax\.interpreters|jax\.__version")
    users = [file.name for file in PACKAGE.rglob("*.py") if pattern.search(file.read_text())]
    assert users == ["jax_internals.py"]


def test_no_rule_knows_about_xla_or_storage():
    for file in [*(PACKAGE / "transforms").glob("*.py"), *(PACKAGE / "optimizers").glob("*.py")]:
        assert not re.search(r"barrier|fence|XLA|backends|narrow\b", file.read_text()), file


def test_no_value_is_changed_through_vars():
    for file in PACKAGE.rglob("*.py"):
        assert not re.search(r"vars\(\w+\)(\.update|\[.*\] = )", file.read_text()), file


@pytest.mark.parametrize("kind", [gradtx.scale_by_adam, gradtx.adam, gradtx.clip_by_global_norm])
def test_stages_and_optimizers_have_five_ancestors(kind):
    assert len(kind.__mro__[1:-1]) == 5


def test_a_rule_shows_at_most_18_members():
    assert len([name for name in dir(gradtx.Rule()) if not name.startswith("_")]) <= 18


def test_importing_gradtx_creates_no_array_and_leaves_the_larger_tools_for_later():
    code = "import sys, gradtx; early = list(sys.modules); from gradtx import *; print(*early)"
    env = {**os.environ, "JAX_PLATFORMS": "none"}  # Creating an array would then be an error.
    command = [sys.executable, "-c", code]
    early = subprocess.check_output(command, cwd=PACKAGE.parent, env=env, text=True).split()
    later = "contrib", "state", "training", "config", "interop.importers", "backends.native"
    assert not {f"gradtx.{x}" for x in later} & set(early)


def test_importing_gradtx_imports_no_other_framework():
    code = "import sys; from gradtx import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert not {"optax", "flax", "equinox", "orbax", "chex", "matplotlib"} & set(loaded.split())
    # `make check-device` runs on machines that lack these.
    assert not {"charset_normalizer", "platformdirs"} & set(loaded.split())
