import ast
import subprocess
import sys
from pathlib import Path

import gradtx

PACKAGE = Path(gradtx.__file__).parent
LAYERS = [
    "absent",
    "paths",
    "dtypes",
    "meshes",
    "selectors",
    "sparse",
    "core",
    "schedules",
    "transforms",
    "combinators",
    "optimizers",
    "contrib",
    "state",
    "config",
    "training",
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
            assert package != "optax", file
            assert "._src" not in name, file


def test_importing_gradtx_imports_no_other_framework():
    code = "import sys, gradtx; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert not {"optax", "flax", "equinox", "orbax", "chex", "matplotlib"} & set(loaded.split())
