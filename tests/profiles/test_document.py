"""The strict reader, and atomic writes."""

import codecs
import json
import os
import stat
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pytest

from trivium.graph.errors import DataError
from trivium.profiles import document
from trivium.profiles.document import Format, write_atomically


@dataclass(frozen=True)
class Step:
    kind: Literal["cpu", "gpu"]
    seconds: float
    pair: tuple[str, int] | None = None


@dataclass(frozen=True)
class Recipe:
    name: str
    steps: tuple[Step, ...]
    sizes: Mapping[str, int] = field(default_factory=dict)


FORMAT = Format("recipe", 1, Recipe)
RECIPE = Recipe("crème 模型", (Step("cpu", 0.5), Step("gpu", 2.0, ("a", 1))), {"/layer.0/x": 3})
TEXT = FORMAT.dumps(RECIPE)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.mark.parametrize(
    "data",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.encode("utf-8-sig"),
        codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(TEXT), sort_keys=True),
        TEXT.replace("2.0", "2"),
        TEXT.replace(": 3", ": 3.0").replace(": 1", ": 1.0"),
    ],
    ids=range(10),
)
def test_the_way_an_editor_saves_changes_nothing(data):
    assert FORMAT.loads(data) == RECIPE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"seconds": 2.0', '"second": 2.0', "'steps[1].second' is unknown. Did you mean 'seconds'?"),
        ('"seconds": 2.0,', "", "'steps[1].seconds' is missing"),
        ('"seconds": 2.0', '"seconds": 2.0, "seconds": 3', "'steps[1].seconds' appears twice"),
        ('"version": 1', '"version": 1, "version": 1', "'version' appears twice"),
        ("0.5", '"0.5"', "'steps[0].seconds' is \"0.5\"; expected"),
        ("0.5", "true", "'steps[0].seconds' is true; expected"),
        ("0.5", "-0.5", "'steps[0].seconds' is -0.5, which is negative"),
        ("0.5", "NaN", "'steps[0].seconds' is NaN"),
        ("0.5", "1e999", "'steps[0].seconds' is Infinity, which is too large"),
        ("0.5", "9" * 400, "which is too large"),
        ("0.5", "9" * 5000, "thousands of digits"),
        ("0.5", "0,5", "line 8, column"),
        ("0.5,", "0.5, // tuned", "it allows no comments"),
        ("null", "null,", "comma"),
        ("0.5", "[" * 100_000, "nested too deeply"),
        ('x": 3', 'x": 3.5', "'sizes[\"/layer.0/x\"]' is 3.5; expected"),
        ('"gpu"', '"tpu"', '\'steps[1].kind\' is "tpu"; expected one of "cpu", "gpu"'),
        ('"a",', "", "'steps[1].pair' has 1 items; expected 2"),
        ('"a"', '"\\ud800"', "'steps[1].pair[0]' holds half of"),
        ("trivium-recipe", "trivium-plan", "'format' is \"trivium-plan\""),
        ('"version": 1', '"version": 2', "format version 2, and this Trivium reads up to 1"),
        ('"version": 1', '"version": true', "'version' is true"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_its_field(old, new, message):
    assert old in TEXT
    with pytest.raises(DataError) as raised:
        FORMAT.loads(TEXT.replace(old, new))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"\x08\x0a\x12\xff\xfe", "not UTF-8"),
        (b"<html>", "line 1, column 1"),
        (b"[1]", "no field 'format'"),
        (TEXT.encode()[:40], "line 3"),
    ],
)
def test_the_wrong_kind_of_file_is_named(tmp_path, data, message):
    (tmp_path / "wrong.json").write_bytes(data)
    with pytest.raises(DataError, match=f"wrong.json.*{message}"):
        FORMAT.load(tmp_path / "wrong.json")


def test_a_bad_path_is_a_data_error(tmp_path):
    for path in (tmp_path / "absent" / "recipe.json", tmp_path):
        with pytest.raises(DataError, match="cannot read the recipe"):
            FORMAT.load(path)
        with pytest.raises(DataError, match="cannot write the recipe"):
            FORMAT.save(path, RECIPE)


def test_old_versions_pass_through_each_migration():
    def rename(old, new):
        return lambda tree: {new if key == old else key: value for key, value in tree.items()}

    old = TEXT.replace('"name"', '"title"')
    assert Format("recipe", 3, Recipe, {1: rename("title", "x"), 2: rename("x", "name")}).loads(old) == RECIPE
    with pytest.raises(DataError, match="version 1 is no longer read"):
        Format("recipe", 2, Recipe).loads(old)


def test_numpy_numbers_are_written_and_nan_is_not():
    assert FORMAT.loads(FORMAT.dumps(Recipe("", (Step("cpu", np.float64(0.5)),)))).steps[0].seconds == 0.5
    with pytest.raises(DataError, match="NaN"):
        FORMAT.dumps(Recipe("", (Step("cpu", float("nan")),)))


@pytest.mark.parametrize("unnamed", [True, False])
def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / "file"
    write_atomically(path, b"old")

    def interrupt(file, chunks, durable):
        file.write(b"ne")
        raise KeyboardInterrupt

    monkeypatch.setattr(document, "_fill", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@posix
def test_a_write_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


@posix
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=FORMAT.save, args=(pipe, RECIPE))
    writer.start()
    assert FORMAT.load(pipe) == RECIPE
    writer.join()
    assert pipe.is_fifo()
