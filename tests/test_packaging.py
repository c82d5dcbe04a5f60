"""A wheel built from the source distribution holds the whole product, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.test_layout import imports

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
OPTIONAL = {"onnxruntime_ep_webgpu", "tensorrt_libs"}
"""Packages that the source uses only if the user has them."""


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the source, since building in place would pick up what earlier builds left."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS.values():
        shutil.copytree(
            ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*", "*~")
        )
    for file in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    # With no format named, `build` makes the source distribution and then the wheel from that.
    python("-m", "build", "--no-isolation", cwd=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    expected = {
        Path(*package.split("."), path.relative_to(source / folder)).as_posix()
        for package, folder in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert "trivium/py.typed" in expected
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_every_module_and_entry_point_loads_from_the_wheel(wheel, tmp_path):
    site = tmp_path / "site"
    wheel.extractall(site)
    script = """
import importlib, importlib.metadata, pkgutil, sys, trivium
for module in pkgutil.walk_packages(trivium.__path__, "trivium."):
    if not module.name.endswith(".__main__"):
        importlib.import_module(module.name)
for entry in importlib.metadata.distribution("trivium").entry_points:
    assert callable(entry.load()), entry
for name, module in list(sys.modules.items()):
    if name.split(".")[0] == "trivium":
        print(module.__file__ or module.__path__[0])
"""
    files = python("-c", script, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}).splitlines()
    assert len(files) > len(FOLDERS)
    assert [file for file in files if not Path(file).is_relative_to(site)] == []


def test_the_pinned_versions_cover_and_satisfy_the_requirements():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    extras = PROJECT["project"]["optional-dependencies"].values()
    for text in [*PROJECT["project"]["dependencies"], *(text for extra in extras for text in extra)]:
        requirement = Requirement(text)
        if requirement.name != "trivium":
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_source_imports_only_what_users_get():
    """The development tools bring many packages along, which would hide a missing requirement."""
    extras = PROJECT["project"]["optional-dependencies"]
    texts = [*PROJECT["project"]["dependencies"], *extras["hub"], *extras["ray"]]
    declared = {canonicalize_name(Requirement(text).name) for text in texts}
    owners = packages_distributions()
    undeclared = {
        (str(path.relative_to(ROOT)), package)
        for folder in FOLDERS.values()
        for path in (ROOT / folder).rglob("*.py")
        for package in {name.split(".")[0] for name, _ in imports(path.read_bytes())}
        if package not in {*sys.stdlib_module_names, "trivium", *OPTIONAL}
        and not declared & set(map(canonicalize_name, owners.get(package, ())))
    }
    assert not undeclared
