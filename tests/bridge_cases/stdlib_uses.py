"""The standard library of Python 3.7, as training code used it."""

import base64
import collections
import configparser
import dataclasses
import fractions
import inspect
import io
import json
import random
import sys
import tempfile
import threading
import time
import typing
from pathlib import Path

from recording import case, main


class Integer:
    """Like a NumPy integer, this hashes as its value and is no `int`."""

    def __init__(self, value):
        self.value = value

    def __hash__(self):
        return self.value


def name_error(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error).__name__


@case
def abstract_collections():
    names = "Callable Collection Container Generator Hashable ItemsView Iterable Iterator KeysView Mapping"
    names += " MutableMapping MutableSequence MutableSet Reversible Sequence Set Sized ValuesView"
    return {
        name: [isinstance(value, getattr(collections, name)) for value in (len, collections.OrderedDict(), [], set())]
        for name in names.split()
    }


@case
def small_names():
    encoded = base64.encodestring(b"mask")
    start = time.process_time()
    is_cpu_time = start <= time.clock() <= time.process_time()
    return [encoded.decode(), base64.decodestring(encoded).decode(), threading.current_thread().isAlive(), is_cpu_time]


@case
def config_files():
    parser = configparser.SafeConfigParser()
    parser.readfp(io.StringIO("[data]\nroot = d\ntrain = %(root)s/train"))
    return dict(parser["data"])


@case
def gcd():
    return [fractions.gcd(a, b) for a, b in [(12, 18), (12, -18), (-12, 0), (0, 0), (1.5, 1.0)]]


@case
def getargspec():
    spec = inspect.getargspec(lambda a, b=2, *rest, **options: None)
    return [spec._asdict(), name_error(inspect.getargspec, lambda *, a: None)]


@case
def imp_and_pipes():
    import imp
    import pipes

    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first.cfg"), Path(folder, "second.py")
        first.write_text("lr = 0.1")
        second.write_text("lr *= 2")
        config = imp.load_source("experiment", str(first))
        is_same = imp.load_source("experiment", str(second)) is config is sys.modules["experiment"]
        failure = [name_error(imp.load_source, "broken", str(second)), "broken" in sys.modules]
    return [config.lr, is_same, failure, imp.new_module("a").__name__, imp.reload(base64).__name__, pipes.quote("a b")]


@case
def sample_from_a_set():
    random.seed(0)
    return [random.sample(set(range(50)), 4), random.Random(1).sample({"a": 1, "b": 2, "c": 3}.keys(), k=2)]


@case
def shuffle_with_a_function():
    lists = [list(range(9)) for _ in range(3)]
    random.seed(0)
    random.shuffle(lists[0], random.random)
    random.shuffle(lists[1], random=lambda: 0.4)
    random.shuffle(lists[2], random=None)
    return lists


@case
def seed_of_another_type():
    random.seed(Integer(5))
    return [random.random(), random.Random(Integer(-7)).random(), name_error(random.seed, [1])]


@case
def whole_floats_as_bounds():
    random.seed(0)
    drawn = [random.randint(0, 1e6), random.randint(-8.0, 8), random.randrange(50.0), random.randrange(0, 90, step=3.0)]
    return [drawn, name_error(random.randint, 0, 2.5)]


@case
def json_with_an_encoding():
    return [json.loads("[1.5]", encoding="utf-8", parse_float=str), json.load(io.StringIO("[2]"), encoding="utf-8")]


@case
def dataclass_as_a_default():
    @dataclasses.dataclass
    class Data:
        size: int = 8

    @dataclasses.dataclass
    class Config:
        train: Data = Data()
        test: Data = dataclasses.field(default=Data(4), repr=False)
        shared: typing.ClassVar[Data] = Data(2)

    refused = name_error(dataclasses.make_dataclass, "Sizes", [("sizes", list, [])])
    return [dataclasses.asdict(Config()), Config().train is Config.train, Config.shared.size, refused]


main()
