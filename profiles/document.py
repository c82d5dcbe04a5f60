"""Reads and writes versioned JSON files strictly, since people edit them by hand."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import difflib
import json
import os
import stat
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from trivium.graph.errors import DataError

Schema = TypeVar("Schema")

LARGEST_FILE = 1 << 30
"""Bytes. Far above any real document; a model given by mistake is not read into memory."""
_LARGEST_NUMBER = 2**63
_PREFIX = "trivium-"


@dataclass(frozen=True)
class Format(Generic[Schema]):
    """One kind of file: a JSON object with `format`, `version` and the fields of `schema`.

    `schema` is a dataclass or `msgspec.Struct` made of others, tuples, mappings, literals, optionals and
    scalars. Every number in a file is finite and not negative. Any mistake raises `DataError`.
    """

    kind: str
    """A word such as `"profile"`; the file says `"format": "trivium-profile"`."""
    version: int
    schema: type[Schema]
    migrations: Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]] = field(default_factory=dict)
    """By old version: turns its fields into those of the next version."""

    def dumps(self, value: Schema) -> str:
        fields = msgspec.to_builtins(value, enc_hook=_plain)
        tree = {"format": _PREFIX + self.kind, "version": self.version, **fields}
        try:
            return json.dumps(tree, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
        except ValueError as error:
            raise DataError(f"this {self.kind} cannot be saved: it holds a NaN or an infinity.") from error

    def loads(self, data: bytes | str, source: str | os.PathLike[str] | None = None) -> Schema:
        """Read a document. `source` is the file to name in errors."""
        try:
            tree = self._current(_parse(data))
            _check(tree, self.schema, "")
            return msgspec.convert(tree, self.schema)
        except (_MistakeError, msgspec.ValidationError) as error:
            raise self.error(str(error), source) from None

    def save(self, path: str | os.PathLike[str], value: Schema) -> None:
        data = self.dumps(value).encode()
        try:
            write_atomically(path, data)
        except OSError as error:
            raise DataError(
                f"cannot write the {self.kind} {os.fspath(path)!r}: {error.strerror}. Choose another path."
            ) from error

    def load(self, path: str | os.PathLike[str]) -> Schema:
        try:
            with open(path, "rb") as file:
                if os.fstat(file.fileno()).st_size > LARGEST_FILE:
                    raise self.error(f"it is over 1 GiB, too large for a {self.kind}. Check the path.", path)
                data = file.read()
        except OSError as error:
            raise DataError(
                f"cannot read the {self.kind} {os.fspath(path)!r}: {error.strerror}. Check the path."
            ) from error
        return self.loads(data, path)

    def error(self, problem: str, source: str | os.PathLike[str] | None = None) -> DataError:
        """The error for a mistake in a document, for checks that go beyond the schema."""
        subject = f"the {self.kind}" if source is None else f"the {self.kind} {os.fspath(source)!r}"
        return DataError(f"{subject} cannot be used: {problem}")

    def _current(self, tree: Any) -> dict[str, Any]:
        """The fields after the header, migrated to the current version."""
        expected = _PREFIX + self.kind
        if isinstance(tree, _Repeated):
            raise _repeated(tree, "")
        found = tree.pop("format", None) if isinstance(tree, dict) else None
        if found != expected:
            said = "it has no field 'format'" if found is None else f"field 'format' is {_show(found)}"
            raise _MistakeError(f'{said}, and a {self.kind} says "format": "{expected}". Check the path.')
        version = tree.pop("version", None)
        if type(version) is not int or version < 1:
            said = "missing" if version is None else _show(version)
            raise _MistakeError(
                f"field 'version' is {said}; expected a format version such as {self.version}."
            )
        if version > self.version:
            raise _MistakeError(
                f"it has format version {_show(version)}, and this Trivium reads up to {self.version}. "
                f"Upgrade Trivium, or make the {self.kind} again with this one."
            )
        for old in range(version, self.version):
            if old not in self.migrations:
                raise _MistakeError(f"format version {version} is no longer read. Make it again.")
            tree = self.migrations[old](tree)
        return tree


def write_atomically(
    path: str | os.PathLike[str], data: bytes | str | Sequence[bytes], *, durable: bool = True
) -> None:
    """Replace a file in one step, so that it is always whole: the old content or the new.

    `durable` makes that hold through a power cut too. Raises `OSError`.
    """
    chunks = [data.encode()] if isinstance(data, str) else [data] if isinstance(data, bytes) else data
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        # A pipe or a device such as /dev/stdout must be written to, not replaced.
        with open(path, "wb") as file:
            file.writelines(chunks)
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:64]}.{os.urandom(6).hex()}.partial")
    try:
        if not _write_unnamed(partial, chunks, durable):
            with open(partial, "xb") as file:
                _fill(file, chunks, durable)
        if mode is not None:
            os.chmod(partial, stat.S_IMODE(mode))
        os.replace(partial, target)
    except BaseException:
        with contextlib.suppress(OSError):  # the error being raised is the one that matters
            partial.unlink()
        raise


def _write_unnamed(path: Path, chunks: Sequence[bytes], durable: bool) -> bool:
    """Write a file that is named only once it is whole, so a kill leaves nothing. Not all systems can."""
    try:
        descriptor = os.open(path.parent, getattr(os, "O_TMPFILE") | os.O_WRONLY, 0o666)  # noqa: B009
    except (AttributeError, OSError):
        return False
    with open(descriptor, "wb") as file:
        _fill(file, chunks, durable)
        try:
            # Giving a directory descriptor, though unused, selects linkat(), which follows the link.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)
        except OSError:
            return False
    return True


def _fill(file: typing.BinaryIO, chunks: Sequence[bytes], durable: bool) -> None:
    file.writelines(chunks)
    file.flush()
    if durable:
        os.fsync(file.fileno())


def _plain(value: Any) -> Any:
    """What msgspec does not write by itself: other mappings, and numpy's scalars."""
    return dict(value) if isinstance(value, Mapping) else value.item()


class _MistakeError(Exception):
    """What is wrong in a document, before the file's name is put in front."""


class _Repeated(dict[str, Any]):
    """An object that gives a key twice. It is reported later, when its place is known."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        result = _Repeated(result)
        seen: set[str] = set()
        result.key = next(key for key, _ in pairs if key in seen or seen.add(key))
    return result


def _number(text: str) -> float:
    """JSON has one kind of number, so 4.0 is as good a count as 4."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _repeated(value: _Repeated, place: str) -> _MistakeError:
    return _MistakeError(f"field {_inside(place, value.key)!r} appears twice. Remove one.")


def _parse(data: bytes | str) -> Any:
    try:
        text = data if isinstance(data, str) else codecs.decode(data, json.detect_encoding(bytes(data[:4])))
    except UnicodeDecodeError:
        raise _MistakeError("it is not UTF-8 or UTF-16 text. Check the path, or save it as UTF-8.") from None
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise _MistakeError("it is empty. Make it again.")
    try:
        return json.loads(text, object_pairs_hook=_object, parse_float=_number)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        before, after = text[: error.pos].rstrip()[-1:], text[error.pos : error.pos + 1]
        if after in ("/", "#"):
            cause = "it allows no comments"
        elif before == "," and after in ("}", "]"):
            cause = "remove the comma before this bracket"
        raise _MistakeError(
            f"line {error.lineno}, column {error.colno} is not valid JSON: {cause}."
        ) from None
    except RecursionError:
        raise _MistakeError("it is nested too deeply. Check the path.") from None
    except ValueError:
        raise _MistakeError("it holds a number with thousands of digits. Check the path.") from None


def _check(value: Any, expected: Any, place: str) -> None:
    """Find the first mistake. msgspec alone names no mapping keys, and lets dataclasses ignore extra ones."""
    if isinstance(value, _Repeated):
        raise _repeated(value, place)
    origin, arguments, fields = _inspect(expected)
    if origin in (typing.Union, types.UnionType) and len(arguments) == 2 and types.NoneType in arguments:
        if value is not None:
            _check(value, arguments[arguments[0] is types.NoneType], place)
    elif origin is Annotated and isinstance(value, dict | list):
        _check(value, arguments[0], place)
        _check_whole(value, expected, place)
    elif fields is not None and isinstance(value, dict):
        _check_fields(value, fields, place)
    elif origin in (dict, Mapping) and isinstance(value, dict):
        for key, item in value.items():
            _check_whole(key, arguments[0], place)
            _check(item, arguments[1], _inside(place, key))
    elif origin in (tuple, list, Sequence) and isinstance(value, list):
        if origin is not tuple or arguments[-1] is ...:
            arguments = arguments[:1] * len(value)
        if len(arguments) != len(value):
            raise _MistakeError(f"field {place!r} has {len(value)} items; expected {len(arguments)}.")
        for index, (item, item_type) in enumerate(zip(value, arguments, strict=True)):
            _check(item, item_type, f"{place}[{index}]")
    else:
        _check_whole(value, expected, place)


def _check_fields(value: dict[str, Any], fields: Mapping[str, tuple[Any, bool]], place: str) -> None:
    for key, item in value.items():
        if key not in fields:
            close = difflib.get_close_matches(key[:100], fields, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"The fields here are {', '.join(fields)}."
            raise _MistakeError(f"field {_inside(place, key[:100])!r} is unknown. {advice}")
        _check(item, fields[key][0], _inside(place, key))
    for key, (_, required) in fields.items():
        if required and key not in value:
            raise _MistakeError(f"field {_inside(place, key)!r} is missing. Add it.")


def _check_whole(value: Any, expected: Any, place: str) -> None:
    if type(value) in (int, float) and not 0 <= value < _LARGEST_NUMBER:
        problem = "negative" if value < 0 else "too large" if value > 0 else "not a number"
        raise _MistakeError(f"field {place!r} is {_show(value)}, which is {problem}.")
    if isinstance(value, str) and not value.isascii() and value.encode(errors="ignore").decode() != value:
        raise _MistakeError(f"field {place!r} holds half of a UTF-16 surrogate pair. Remove it.")
    if type(value) is expected:
        return
    try:
        msgspec.convert(value, expected)
    except msgspec.ValidationError as error:
        wanted = str(error)[0].lower() + str(error)[1:].split(", got")[0]
        if typing.get_origin(expected) is Literal:
            wanted = "expected one of " + ", ".join(map(_show, typing.get_args(expected)))
        raise _MistakeError(f"field {place!r} is {_show(value)}; {wanted}.") from None


@cache
def _inspect(expected: Any) -> tuple[Any, tuple[Any, ...], Mapping[str, tuple[Any, bool]] | None]:
    """A type's origin and arguments; for a record, the type of each field and whether it is required."""
    origin, arguments, fields = typing.get_origin(expected), typing.get_args(expected), None
    if isinstance(expected, type) and issubclass(expected, msgspec.Struct):
        fields = {each.encode_name: (each.type, each.required) for each in msgspec.structs.fields(expected)}
    elif dataclasses.is_dataclass(expected):
        hints = typing.get_type_hints(expected, include_extras=True)
        fields = {
            each.name: (hints[each.name], each.default is each.default_factory is dataclasses.MISSING)
            for each in dataclasses.fields(expected)
        }
    return origin, arguments, fields


def _inside(place: str, key: str) -> str:
    if key.isidentifier():
        return f"{place}.{key}" if place else key
    return f'{place}["{key}"]'


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
