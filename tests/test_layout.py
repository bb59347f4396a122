import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gradtx

PACKAGE = Path(gradtx.__file__).parent
LAYERS = [
    "aliases",
    "frameworks",
    "optax_names",
    "masked_node",
    "containers",
    "paths",
    "dtypes",
    "meshes",
    "jax_internals",
    "jaxprs",
    "mutation",
    "selectors",
    "sparse",
    "core",
    "schedules",
    "transforms",
    "line_search",
    "combinators",
    "optimizers",
    "contrib",
    "state",
    "tree_utils",
    "tree",
    "config",
    "copies",
    "training",
    "train_state",
    "nnx",
    "testing",
    "__init__",
    "examples",
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_those_above_it_and_only_public_jax():
    for file in PACKAGE.rglob("*.py"):
        own = LAYERS.index(file.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for name in imports(file):
            package, layer, *_ = [*name.split("."), "__init__"]
            assert package != "gradtx" or LAYERS.index(layer) <= own, f"{file} imports {name}"
            assert package != "optax" or file.name == "as_optax.py", file  # For an annotation.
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


def test_each_folder_of_the_core_imports_only_from_those_above_it():
    folders = ["spec", "leaf", "backends", "tree"]
    for number, folder in enumerate(folders):
        for file in (PACKAGE / "core" / folder).rglob("*.py"):
            used = {x.split(".")[2] for x in imports(file) if x.startswith("gradtx.core.")}
            assert used <= set(folders[: number + 1]), file


def test_one_file_holds_what_depends_on_jaxs_version_and_extension_points():
    pattern = re.compile(r"jax\.extend|jax\.interpreters|jax\.__version")
    users = [file.name for file in PACKAGE.rglob("*.py") if pattern.search(file.read_text())]
    assert users == ["jax_internals.py"]


def test_no_rule_knows_about_xla_or_storage():
    for file in [*(PACKAGE / "transforms").glob("*.py"), *(PACKAGE / "optimizers").glob("*.py")]:
        assert not re.search(r"as_stored|barrier|fence|XLA|backends|narrow\b", file.read_text()), (
            file
        )


def test_no_value_is_changed_through_vars():
    for file in PACKAGE.rglob("*.py"):
        assert not re.search(r"vars\(\w+\)(\.update|\[.*\] = )", file.read_text()), file


@pytest.mark.parametrize("kind", [gradtx.scale_by_adam, gradtx.adam, gradtx.clip_by_global_norm])
def test_stages_and_optimizers_have_five_ancestors(kind):
    assert len(kind.__mro__[1:-1]) == 5


def test_a_rule_shows_at_most_18_members():
    assert len([name for name in dir(gradtx.Rule()) if not name.startswith("_")]) <= 18


def test_importing_gradtx_imports_no_other_framework():
    code = "import sys, gradtx; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert not {"optax", "flax", "equinox", "orbax", "chex", "matplotlib"} & set(loaded.split())
    # `make check-device` runs on machines that lack these.
    assert not {"charset_normalizer", "platformdirs"} & set(loaded.split())
