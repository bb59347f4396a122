"""Loading an optimizer from keyword arguments, or from the text of a file."""

import gradtx as g


def imported(dialect, name, **config):
    return g.from_config({"class_name": name, "config": config}, dialect)


def load(tmp_path, name, text, encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return g.load_config(tmp_path / name, **options)
