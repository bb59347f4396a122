import sys

import pytest

import gradtx as g
from tests.interop.importers.loading import load

TEXTS = {
    "json": '{"class_name": "AdamW",\n"config":{"learning_rate":1e-3,"b1":"0.5","mask":"é"}}\n',
    "toml": 'class_name = "ADAMW"\n[config]\nlearning_rate = 1e-3\nb1 = 0.5\nmask = "é"\n',
    "YML": "class_name: adamw  # A comment.\nconfig:\n  learning_rate: 1e-3\n  b1: .5\n  mask: é\n",
}


WIDE = ["utf-16-be", "utf-16-le", "utf-32", "utf-32-be"]
REFUSED = {"json": ["cp1252"], "toml": ["cp1252", "utf-16", *WIDE], "YML": ["cp1252", *WIDE]}


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", *WIDE])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_opens_or_is_told_to_be_utf8(tmp_path, suffix, encoding, newline):
    text = TEXTS[suffix].replace("\n", newline)
    if encoding in REFUSED[suffix]:
        for each in text, text.replace("é", "é" if encoding == "cp1252" else "e"):
            with pytest.raises(ValueError, match="Save it as UTF-8"):
                load(tmp_path, f"a.{suffix}", each, encoding)
    else:
        assert load(tmp_path, f"a.{suffix}", text, encoding) == g.adamw(1e-3, 0.5, mask="é")


@pytest.mark.parametrize(("typed", "value"), [("yes", True), ("On", True), ("NO", False)])
def test_the_booleans_of_older_yaml_are_read(tmp_path, typed, value):
    text = f"class_name: adam\nconfig: {{learning_rate: 1, nesterov: {typed}}}"
    assert load(tmp_path, "a.yaml", text) == g.adam(1, nesterov=value)


def test_utf8_is_read_as_utf8_however_odd_its_letters(tmp_path):
    assert load(tmp_path, "a.yaml", "class_name: freeze\nconfig: {mask: θ1}") == g.freeze("θ1")


def test_yaml_may_share_parts_and_have_steps_as_keys(tmp_path):
    text = """
    class_name: chain
    config:
      transforms:
      - class_name: sgd
        config: &shared
          momentum: 0.5
          learning_rate:
            class_name: piecewise_constant_schedule
            config: {init_value: 1, boundaries_and_scales: {1e3: 1e-1}}
      - {class_name: sgd, config: {<<: *shared, momentum: 0.25}}
    """
    rate = g.piecewise_constant_schedule(1, {1000: 0.1})
    assert load(tmp_path, "a.yaml", text) == g.chain(g.sgd(rate, 0.5), g.sgd(rate, 0.25))


def test_a_foreign_file_opens(tmp_path):
    text = "class_name: sgd\nconfig: {lr: 1e-2}"
    assert load(tmp_path, "a.yaml.txt", text, dialect="torch") == g.chain(g.sgd(0.01))


def aliases(levels, copies):
    lines = (f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * copies)}]" for n in range(levels))
    return "\n".join(["a0: &a0 [x]", *lines])


STEPS = "class_name: piecewise_constant_schedule\nconfig: {init_value: 1, boundaries_and_scales: "


@pytest.mark.parametrize(
    ("typed", "steps"),
    [("010000", 10000), ("09", 9), ("1_000", 1000), ("0o17", 15), ("0x1F", 31), ("1.0e+3", 1000)],
)
def test_yaml_has_the_numbers_of_version_1_2(tmp_path, typed, steps):
    got = load(tmp_path, "a.yaml", STEPS + f"{{{typed}: 0.5}}}}")
    assert got == g.piecewise_constant_schedule(1, {steps: 0.5})


BAD = [
    ("json", '{"config": {"b1": 1, "b1": 2}}', "duplicate key 'b1'"),
    ("toml", "b1 = 1\nb1 = 2\n", "line 2, at 'b1 = 2'.*duplicate key"),
    ("yaml", "config:\n  b1: 1\n  b1: 2", "duplicate key 'b1'"),
    ("yaml", "a: &a {b1: 1}\nb: {<<: *a, b2: 1, b2: 2}", "duplicate key 'b2'"),
    ("toml", "a = 1\rb = 2\r", "CR alone"),
    ("json", '{"config": {"b1": 0,9}}', "decimal comma"),
    ("toml", "[config]\nb1 = 0,9\n", "decimal comma"),
    ("yaml", "class_name: sgd\nconfig:\n  learning_rate: 1,5e-3", "decimal comma"),
    ("yaml", "class_name: sgd\nconfig: {learning_rate: 0,001}", "decimal comma"),
    ("yaml", "class_name: sgd\nconfig: {learning_rate: '10,000'}", "thousands, write 10000"),
    ("yaml", "class_name: sgd\nconfig:\n  learning_rate: 1:30", "got '1:30'"),
    ("yaml", "a: {1000: 1, 1_000: 2}", "duplicate key 1000"),
    ("yaml", STEPS + "{1000: 0.1, 1e3: 0.5}}", "duplicate key 1000"),
    ("json", "{\n\u201cclass_name\u201d: 1}", "line 2.*curly quotes"),
    ("json", " ", "empty"),
    ("json", "[1]", "must be a dict"),
    ("ini", "[a]", "must end in one of"),
    ("yaml", "!!python/object/apply:os.getcwd []", "not valid YAML"),
    ("json", " " * 2**22 + "{}", "larger than 4 MB"),
    ("yaml", aliases(40, 9), "larger than 4 MB"),
    ("yaml", aliases(70, 1), "more than 64 levels"),
    ("yaml", "&a [*a]", "more than 64 levels"),
    ("yaml", "[" * 10**6, "more than 64 levels"),
    ("json", "[" * 10**6, "more than 64 levels"),
    ("json", '{"a":' * 65 + "1" + "}" * 65, "more than 64 levels"),
    ("json", '{"a":' * 64 + "1" + "}" * 64, "class_name"),
    ("toml", "a = " + "[" * 10**6, "more than 64 levels"),
    ("toml", "a." * 10**6 + "a = 1", "more than 64 levels"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), BAD, ids=[f"{x[0]}-{x[2]}" for x in BAD])
def test_a_bad_file_is_an_error_that_names_it_and_the_cause(tmp_path, suffix, text, message):
    with pytest.raises((TypeError, ValueError), match=f"a.{suffix}: .*{message}"):
        load(tmp_path, f"a.{suffix}", text)


def test_without_the_yaml_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ruamel.yaml", None)
    monkeypatch.delitem(sys.modules, "gradtx.config.yaml_files", raising=False)
    monkeypatch.delattr("gradtx.config.yaml_files", raising=False)
    with pytest.raises(ImportError, match=r"pip install ruamel\.yaml"):
        load(tmp_path, "a.yaml", "a: 1")
