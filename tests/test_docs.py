import re
from pathlib import Path

import pytest

import gradtx
from tests.flax_nnx import nnx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture
def promotion(page, request):
    if page.name == "flax-and-equinox.md":
        request.getfixturevalue("standard_promotion")


def code(page):
    text = page.read_text() if nnx else page.read_text().partition("\n## NNX")[0]
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


@pytest.mark.exhaustive("README.md")
@pytest.mark.usefixtures("promotion")
@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda page: page.name)
def test_the_code_blocks_run(page):
    names = {"__name__": "__main__"}
    exec(compile(code(page), str(page), "exec"), names)
    assert names.keys() & {"gradtx", "optax"}


def test_the_yaml_block_loads(tmp_path):
    (block,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/saving.md").read_text(), re.DOTALL)
    (tmp_path / "a.yaml").write_text(block)
    want = gradtx.sgd(gradtx.cosine_decay_schedule(0.1, 1000), 0.9)
    assert gradtx.load_config(tmp_path / "a.yaml") == want


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
