"""The cache, through crowds, kills, damage and disks that refuse."""

import contextlib
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from trivium.graph.errors import DataError
from trivium.profiles.cache import Cache, _room

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and permissions")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def start(script, *arguments):
    prelude = "import sys\nfrom trivium.profiles.cache import Cache\n"
    return subprocess.Popen([sys.executable, "-c", prelude + script, *map(str, arguments)])


def test_any_key_comes_back_and_stays_inside_the_folder(cache_dir):
    keys = ["", "../../escape", "a/b\\c:*?", "CON", "x" * 5000, "模型\0\ud800", "Key", "key"]
    for index, key in enumerate(keys):
        Cache().put("plans", key, b"x" * index)
    assert [Cache().get("plans", key) for key in keys] == [b"x" * index for index in range(len(keys))]
    assert Cache().get("blobs", "key") is None
    assert len(files(cache_dir / "plans")) == len(files(cache_dir.parent)) == len(keys)
    with pytest.raises(DataError, match="not a kind"):
        Cache().put("../plans", "key", b"")


def test_the_first_format_is_still_read(cache_dir):
    (cache_dir / "plans").mkdir(parents=True)
    entry = bytes.fromhex("7472697669756d01abb62aebe5e5f9cd0509e5a8806824ad76616c7565")
    (cache_dir / "plans" / "c90410d95d2717d25061ac0bfc711270.trivium").write_bytes(entry)
    assert Cache().get("plans", "key") == b"value"


def test_looking_creates_nothing(cache_dir):
    cache = Cache()
    cache.clear()
    assert (cache.path, cache.get("plans", "key"), cache.usage()) == (cache_dir, None, {})
    assert not cache_dir.exists()


def test_clear_removes_only_what_is_ours(tmp_path):
    theirs = [tmp_path / name for name in ("notes.txt", "plans/wedding.json", f"blobs/{'0' * 32}")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (tmp_path / "empty").mkdir()
    cache = Cache(tmp_path)
    for kind, key in [("plans", "a"), ("plans", "b"), ("kernels", "a")]:
        cache.put(kind, key, bytes(76))
    assert cache.usage() == {"kernels": (1, 100), "plans": (2, 200)}
    cache.clear("plans")
    assert cache.usage() == {"kernels": (1, 100)}
    cache.clear()
    assert files(tmp_path) == sorted(theirs)
    assert (tmp_path / "empty").exists()
    assert not (tmp_path / "kernels").exists()
    cache.put("kernels", "a", b"again")
    assert cache.get("kernels", "a") == b"again"


def test_the_least_recently_used_go_first(tmp_path):
    cache = Cache(tmp_path, limit=3500)
    for key in "abc":
        cache.put("blobs", key, bytes(1000))
    cache.get("blobs", "a")
    cache.put("plans", "d", bytes(1000))
    assert [key for key in "abc" if cache.get("blobs", key)] == ["a", "c"]
    cache.put("blobs", "a", bytes(5000))
    assert cache.get("blobs", "a") is None
    assert cache.usage() == {"blobs": (1, 1024), "plans": (1, 1024)}


def test_random_use_keeps_to_the_limit_and_returns_only_the_last_value(tmp_path):
    cache, rng, last = Cache(tmp_path, limit=20_000), random.Random(0), {}
    for _ in range(300):
        key = str(rng.randrange(30))
        assert cache.get("blobs", key) in (None, last.get(key))
        last[key] = rng.randbytes(rng.choice([0, 10, 3000, 19_000]))
        cache.put("blobs", key, last[key])
        assert cache.get("blobs", key) == last[key]
        assert cache.usage()["blobs"][1] <= 20_000


@pytest.mark.parametrize(
    ("text", "limit"), [("0", 0), ("123", 123), ("500MB", 5e8), (" 1.5 gib ", 1.5 * 2**30), ("2G", 2e9)]
)
def test_the_limit_is_read_with_its_unit(monkeypatch, text, limit):
    monkeypatch.setenv("TRIVIUM_CACHE_LIMIT", text)
    assert Cache().limit == limit


@pytest.mark.parametrize("text", ["-1", "lots", "1,5GB"])
def test_a_bad_limit_names_the_variable(monkeypatch, text):
    monkeypatch.setenv("TRIVIUM_CACHE_LIMIT", text)
    with pytest.raises(DataError, match="TRIVIUM_CACHE_LIMIT"):
        Cache()


def test_any_damage_is_a_miss_and_is_rebuilt(tmp_path):
    cache = Cache(tmp_path)
    cache.put("plans", "other", b"other")
    (other,) = files(tmp_path)
    cache.put("plans", "key", b"value")
    (path,) = set(files(tmp_path)) - {other}
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    cut = [whole[:at] for at in range(len(whole))]
    for damaged in (*flipped, *cut, whole + b"\0", other.read_bytes()):
        path.write_bytes(damaged)
        assert cache.get("plans", "key") is None
        cache.put("plans", "key", b"value")
        assert cache.get("plans", "key") == b"value"


def test_processes_write_read_evict_and_clear_at_once(tmp_path):
    script = """
import os, random, time
cache, rng, hits = Cache(sys.argv[1], limit=300_000), random.Random(sys.argv[2]), 0
open(os.path.join(sys.argv[1], sys.argv[2]), "w").close()
while not all(os.path.exists(os.path.join(sys.argv[1], name)) for name in "012"):
    time.sleep(0.01)
for step in range(300):
    key = rng.randrange(1, 9)
    cache.put("blobs", str(key), bytes([key, rng.randrange(256)]) * 25_000)
    if (data := cache.get("blobs", str(key := rng.randrange(1, 9)))) is not None:
        assert data == bytes([key, data[1]]) * 25_000
        hits += 1
    if step % 100 == 50 and sys.platform != "win32":
        cache.clear()
assert hits
"""
    processes = [start(script, tmp_path, seed) for seed in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert sum(path.stat().st_size for path in files(tmp_path)) <= 300_000


@posix
@pytest.mark.parametrize("unnamed", [True, False])
def test_a_kill_during_a_write_loses_nothing(tmp_path, unnamed):
    # The kernel kills a process that writes past its file size limit: here, a tenth of the way through.
    script = """
import os, resource, signal
if sys.argv[2] == "False":
    vars(os).pop("O_TMPFILE", None)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
Cache(sys.argv[1]).put("blobs", "key", bytes(1_000_000))
"""
    Cache(tmp_path).put("blobs", "key", b"old")
    assert start(script, tmp_path, unnamed).wait() == -signal.SIGXFSZ
    assert Cache(tmp_path).get("blobs", "key") == b"old"
    assert Cache(tmp_path).usage() == {"blobs": (1, 27)}
    assert unnamed or len(files(tmp_path)) == 2
    for path in files(tmp_path):
        os.utime(path, (0, 0))
    _room.clear()  # as in a later process
    Cache(tmp_path).put("blobs", "key", b"new")
    assert len(files(tmp_path)) == 1


@posix
def test_a_full_disk_costs_one_log_line(tmp_path, caplog):
    import resource

    cache, limits = Cache(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    cache.put("blobs", "kept", b"kept")
    cache.put("blobs", "key", b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        for _ in range(2):
            Cache(tmp_path).put("blobs", "key", bytes(1 << 25))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert (cache.get("blobs", "key"), cache.get("blobs", "kept")) == (None, b"kept")
    assert len(files(tmp_path)) == 1
    cache.put("blobs", "key", b"room again")
    assert cache.get("blobs", "key") == b"room again"


@contextlib.contextmanager
def unprivileged():
    """Permissions do not bind the superuser, so give up being one for a while."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@posix
def test_a_read_only_cache_serves_and_is_not_written(caplog):
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(folder)
        cache.put("plans", "key", b"value")
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o555)
        with unprivileged():
            cache.put("plans", "other", b"value")
            cache.put("blobs", "other", b"value")
            assert (cache.get("plans", "key"), cache.get("plans", "other")) == (b"value", None)
            with pytest.raises(DataError, match="read-only"):
                cache.clear()
    assert len(caplog.records) == 1
    assert folder in caplog.text


def test_a_file_in_place_of_the_folder_is_left_alone(tmp_path):
    (path := tmp_path / "file").write_text("mine")
    cache = Cache(path)
    cache.put("plans", "key", b"value")
    cache.clear()
    assert (cache.get("plans", "key"), cache.usage(), path.read_text()) == (None, {}, "mine")
