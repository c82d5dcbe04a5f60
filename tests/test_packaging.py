"""A wheel built from the source distribution holds the whole product, and works away from the checkout."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy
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


def lines_of(file):
    return [x for x in (ROOT / file).read_text(encoding="utf-8").splitlines() if not x.startswith("#")]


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
    pins = dict(line.split("==") for line in lines_of("constraints.txt"))
    extras = PROJECT["project"]["optional-dependencies"].values()
    for text in [*PROJECT["project"]["dependencies"], *(text for extra in extras for text in extra)]:
        requirement = Requirement(text)
        if requirement.name != "trivium":
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_source_imports_only_what_users_get():
    """The development tools bring many packages along, which would hide a missing requirement."""
    extras = PROJECT["project"]["optional-dependencies"]
    texts = [*PROJECT["project"]["dependencies"], *extras["hub"], *extras["serve"], *extras["ray"]]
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


def test_the_list_for_owners_of_a_build_is_the_requirements_less_onnxruntime():
    others = [x for x in PROJECT["project"]["dependencies"] if Requirement(x).name != "onnxruntime"]
    assert lines_of("requirements-own-onnxruntime.txt") == others


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("win32", "ARM64", False),
        ("darwin", "x86_64", False),
        ("win32", "AMD64", True),
        ("darwin", "arm64", True),
    ],
)
def test_openvino_is_required_only_where_it_has_a_wheel(system, machine, has_wheel):
    (openvino,) = (x for x in map(Requirement, PROJECT["project"]["dependencies"]) if x.name == "openvino")
    assert openvino.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_wheel


MAIN_JOB = """
import numpy, onnx.parser, onnxruntime, trivium
for opset in (17, onnx.defs.onnx_opset_version()):
    model = onnx.parser.parse_model(f'''<ir_version: 10, opset_import: ["": {opset}]>
        g (float[n, 256] x, float[256, 256] w) => (float[n, 256] y) {{ m = MatMul(x, w) y = Relu(m) }}''')
    x, w = numpy.random.default_rng(0).standard_normal((2, 256, 256), "float32")
    graph = trivium.compile(model, samples={"x": x, "w": w}, budget=1)
    session = trivium.InferenceSession(model.SerializeToString())
    for y in graph.run({"x": x, "w": w})["y"], session.run(None, {"x": x, "w": w})[0]:
        numpy.testing.assert_allclose(y, (x @ w).clip(0), atol=1e-3)
    assert "onnxruntime:cpu" in str(graph.explain()) or "openvino:cpu" in str(graph.explain())
print(onnxruntime.__version__, *onnxruntime.get_available_providers(), trivium.__file__)
"""


class Environment:
    """A fresh environment that has this one's packages, by links, but no onnxruntime and no Trivium."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        for entry in Path(numpy.__file__).parents[1].iterdir():
            if not re.match(r"onnxruntime|trivium|__editable__|__pycache__|.*\.pth$", entry.name):
                (self.site / entry.name).symlink_to(entry)

    def run(self, *arguments, cwd=None):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables |= {"TRIVIUM_CACHE_DIR": str(self.folder / "cache"), "PIP_COMPILE": "false"}
        command = [self.python, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=variables, cwd=cwd or self.folder)

    def output(self, *arguments, cwd=None):
        result = self.run(*arguments, cwd=cwd)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def fetch(self, requirement):
        result = self.run("-m", "pip", "install", "--no-deps", requirement)
        if result.returncode:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                f"cannot get {requirement}: {result.stderr}"
            )


@pytest.fixture
def environment(tmp_path):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("installs wheels that exist for x86-64 Linux")
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")


def test_it_works_beside_the_oldest_onnxruntime_and_without_openvino(wheel, environment):
    environment.fetch("onnxruntime==1.24.*")
    environment.output("-m", "pip", "install", wheel.filename)
    for link in environment.site.glob("openvino*"):
        link.unlink()
    version, *_, file = environment.output("-W", "error", "-c", MAIN_JOB).split()
    assert version.startswith("1.24.") and Path(file).is_relative_to(environment.site)
    assert "openvino: it is not installed" in environment.output("-m", "trivium", "devices")


def test_the_readmes_route_keeps_cuda_and_a_clash_comes_with_its_repair(wheel, environment):
    def shell(commands):
        for command in commands.splitlines():
            words = [wheel.filename if word == "." else word for word in shlex.split(command)]
            environment.output("-m", *words, cwd=ROOT)

    pins = dict(line.split("==") for line in lines_of("constraints.txt"))
    build = f"onnxruntime-gpu=={pins['onnxruntime']}"
    environment.fetch(build)
    shell(re.search(r"```sh\n(pip install -r .*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1])
    assert "CUDAExecutionProvider" in environment.output("-c", MAIN_JOB).split()
    listing = environment.output("-m", "trivium", "devices")
    assert "onnxruntime:cuda" in listing and "one folder" not in listing

    shell("pip install .")
    warning = environment.run("-c", "import trivium; trivium.devices()").stderr
    assert "onnxruntime and onnxruntime-gpu are installed in one folder" in warning
    assert f"pip uninstall -y onnxruntime onnxruntime-gpu && pip install {build}\n" in warning
