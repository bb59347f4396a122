"""A MkDocs hook that fills ``reference.md`` from the docstrings."""

import inspect
import re
import textwrap
from typing import Any

import gradtx
import gradtx.testing
from gradtx.core.spec.value import shown

MARK = "<!-- The docstrings go here. -->"
SECTIONS = {
    "Optimizers": ("optimizers", "transforms.proximal"),
    "Stages": ("transforms", "line_search"),
    "Chains and wrappers": ("combinators", "core.min_rank", "core.as_optax", "core.tree.slow"),
    "Schedules": ("schedules",),
    "Contrib": ("contrib",),
    "Gradients and steps": ("sparse", "training", "core.tree.apply", "core.apply_gradients"),
    "State and configs": ("state", "config"),
    "Trees": ("tree_utils",),
    "Your own stages": ("core", "testing", "masked_node"),
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    if MARK not in markdown:
        return markdown
    modules = gradtx, gradtx.contrib, gradtx.testing, gradtx.tree_utils
    public = {(x.__name__, name): getattr(x, name) for x in modules for name in x.__all__}
    parts = []
    for title, homes in SECTIONS.items():
        parts.append(f"## {title}")
        for key, thing in sorted(public.items()):
            home = getattr(thing, "__module__", "").removeprefix("gradtx.")
            if home.startswith(homes) and getattr(thing, "__name__", None) == key[1]:
                parts.append(_entry(*key, public.pop(key)))
    return markdown.replace(MARK, "\n\n".join(parts))


def _entry(module: str, name: str, thing: Any) -> str:
    call = textwrap.fill(f"{module}.{name}({_arguments(thing)})", 84, subsequent_indent="    ")
    return f"### {name}\n\n```text\n{call}\n```\n\n{_as_markdown(inspect.getdoc(thing) or '')}"


def _arguments(thing: Any) -> str:
    words: list[str] = []
    for each in inspect.signature(thing).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(
            stars + each.name + (each.default is not each.empty) * f"={shown(each.default)}"
        )
    return ", ".join(words)


def _as_markdown(docstring: str) -> str:
    text, mark, example = docstring.partition(">>>")
    text = re.sub(r"^(Args|Attributes|Returns):\n((?:    .*\n?)+)", _as_list, text, flags=re.M)
    return text.replace("::\n", ":\n") + (mark and f"\n```text\n{mark}{example}\n```")


def _as_list(section: re.Match[str]) -> str:
    body = re.sub(r"^(\w+): ", r"- `\1`: ", textwrap.dedent(section[2]), flags=re.M)
    return f"**{section[1].replace('Args', 'Arguments')}**\n\n{body}"
