"""PyYAML 5.4, as training code used it."""

import io

import yaml
from recording import case, main

CONFIG = "lr: 1.0e-3\nbetas: !!python/tuple [0.9, 0.99]\nbase: &base {depth: 2}\nmodel: {<<: *base, act: relu}"


@case
def load():
    return [repr(yaml.load(CONFIG)), repr(yaml.load(stream=io.StringIO(CONFIG))), repr(yaml.load(CONFIG, None))]


@case
def load_all():
    return list(yaml.load_all("a: 1\n---\n[2, 3]"))


@case
def registered_tags():
    yaml.add_constructor("!join", lambda loader, node: "/".join(loader.construct_sequence(node)))
    return yaml.load("!join [data, train]")


@case
def tags_that_run_code_are_refused():
    errors = []
    for text in ("object/apply:builtins.len [[1]]", "object/new:builtins.list []", "module:math ''"):
        try:
            yaml.load("!!python/" + text)
        except yaml.YAMLError as error:
            errors.append(type(error).__name__)
    return errors


main()
