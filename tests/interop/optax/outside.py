"""Runs other projects' own tests and examples with ``gradtx.optax`` in optax's place.

usage: python -m tests.interop.optax.outside FOLDER [PROJECT ...]

It makes an environment in the folder, and downloads each project's source there. A test that fails
is run again with optax, and counts against gradtx only if it then passes. An example must print
optax's numbers.
"""

import os
import re
import subprocess
import sys
import tarfile
import venv
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

HERE = Path(__file__).resolve().parent
# The newest JAX on which this Flax can import NNX.
NEEDS = "jax==0.12.1 absl-py beartype dm-haiku hypothesis matplotlib networkx pytest scikit-learn"


class Project(NamedTuple):
    """``tests`` are run whole. Of ``among``, only the tests whose source names optax are run."""

    version: str
    tests: str = ""
    among: str = ""
    examples: str = ""


PROJECTS = {
    "flax": Project(
        "0.12.12",
        "tests/nnx/optimizer_test.py tests/nnx/ema_test.py",
        """tests/cursor_test.py tests/linen/linen_test.py tests/serialization_test.py
        tests/traverse_util_test.py tests/nnx/graph_utils_test.py tests/nnx/helpers_test.py
        tests/nnx/integration_test.py tests/nnx/mutable_array_test.py tests/nnx/spmd_test.py
        tests/nnx/transforms_test.py""",
        """examples/nnx_toy_examples/02_lifted_transforms.py
        examples/nnx_toy_examples/03_train_state.py
        examples/nnx_toy_examples/04_data_parallel_with_jit.py
        examples/nnx_toy_examples/07_array_leaves.py""",
    ),
    "numpyro": Project("0.22.0", "test/test_optimizers.py"),
    "blackjax": Project(
        "1.7.1",
        "tests/vi/test_fullrank_vi.py tests/vi/test_meanfield_vi.py tests/vi/test_svgd.py",
        "tests/adaptation/test_adaptation.py tests/mcmc/test_sampling.py",
    ),
    "gpjax": Project(
        "1.3.0",
        "tests/test_fit.py tests/test_integration_equinox.py tests/test_state_space/test_fit.py",
    ),
    "rlax": Project("0.1.9", "rlax/_src/mpo_ops_test.py"),
    "dynamax": Project("1.0.3", "dynamax/parameters_test.py dynamax/utils/test_optimize.py"),
    # These publish no tests with their source, so the programs are ours.
    "optimistix": Project("0.1.0", examples="optimistix_solves.py"),
    "equinox": Project("0.13.8", examples="equinox_loop.py"),
    "flowjax": Project("19.2.1", examples="flowjax_fit.py"),
    "jaxopt": Project("0.8.5", examples="jaxopt_solver.py"),
    "evosax": Project("0.3.2", examples="evosax_search.py"),
}


class Run:
    def __init__(self, folder, name):
        self.python, self.project = folder / "env" / "bin" / "python", PROJECTS[name]
        self.source, wanted = (
            folder / f"{name}-{self.project.version}",
            f"{name}=={self.project.version}",
        )
        self.pip("install", wanted, *NEEDS.split())
        if not self.project.tests:
            self.source = HERE.parents[1] / "data" / "outside"
        elif not self.source.exists():
            self.pip("download", "--no-deps", "--no-binary", name, "--dest", folder, wanted)
            with tarfile.open(f"{self.source}.tar.gz") as archive:
                archive.extractall(folder, filter="data")

    def pip(self, *arguments):
        subprocess.run([self.python, "-m", "pip", "-qq", *arguments], check=True)

    def output(self, *arguments):
        added = {"PYTHONPATH": f"{HERE}{os.pathsep}{HERE.parents[2]}", "MPLBACKEND": "agg"}
        options = {"cwd": self.source, "env": os.environ | added, "capture_output": True}
        return subprocess.run([self.python, *arguments], text=True, **options)

    def pytest(self, *arguments):
        """Returns ``(outcome, whether gradtx took a step)`` by test."""
        (report := self.source / "report.xml").unlink(missing_ok=True)
        options = "-p", "swap", "-c", os.devnull, "--rootdir=.", f"--junitxml={report}"
        done = self.output("-m", "pytest", *options, "--continue-on-collection-errors", *arguments)
        with (self.source / "pytest.log").open("a") as log:
            log.write(done.stdout + done.stderr)

        def outcome(case):
            tags = [x.tag for x in case if x.tag in ("failure", "error", "skipped")]
            return [*tags, "passed"][0], case.find(".//*[@value='True']") is not None

        cases = ElementTree.parse(report).iter("testcase")
        return {f"{x.get('classname')}::{x.get('name')}": outcome(x) for x in cases}

    def tests(self):
        """Yields each test's name and verdict."""
        for files, options in (self.project.tests, ()), (self.project.among, ("--naming=optax",)):
            ours = self.pytest(*options, *files.split()) if files else {}
            if any(outcome in ("failure", "error") for outcome, _ in ours.values()):
                theirs = self.pytest("--real-optax", "--last-failed", *options, *files.split())
            for name, (outcome, is_used) in ours.items():
                if outcome == "passed":
                    yield name, "pass" if is_used else "pass and take no step"
                elif outcome != "skipped":
                    yield name, "FAIL" if theirs[name][0] == "passed" else "fail with optax too"

    def examples(self):
        seeded = "import numpy, runpy, sys; numpy.random.seed(0); sys.argv.pop(0); "
        seeded += "runpy.run_path(sys.argv[0], run_name='__main__')"
        for script in self.project.examples.split():
            ours = self.output("-c", seeded, HERE / "swap.py", script)
            if (theirs := self.output("-c", seeded, script)).returncode:
                yield script, "examples fail with optax too"
                continue
            got, want = (np.float64(re.findall(r"\d+\.\d+", x.stdout)) for x in (ours, theirs))
            is_same = got.shape == want.shape and np.allclose(got, want, 1e-3, 1e-5)
            yield script, "examples agree" if is_same and not ours.returncode else "FAIL"


def main(folder, *names):
    folder = Path(folder).resolve()
    if not (folder / "env").exists():
        venv.create(folder / "env", with_pip=True)
        pip = folder / "env" / "bin" / "pip"
        subprocess.run([pip, "install", "--quiet", f"{HERE.parents[2]}[optax]"], check=True)
    failures = 0
    for name in names or PROJECTS:
        run = Run(folder, name)
        verdicts = dict([*run.tests(), *run.examples()])
        counts = np.unique(list(verdicts.values()), return_counts=True)
        print(name, run.project.version, *(f"| {n} {x}" for x, n in zip(*counts, strict=True)))
        for test, verdict in verdicts.items():
            if "fail" in verdict.lower():
                print(f"  {verdict}: {test}", flush=True)
        failures += list(verdicts.values()).count("FAIL")
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
