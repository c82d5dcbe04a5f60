"""The layers import only downwards, keep out of each other's private names."""

import ast
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ["api", "scheduler", "tuner", "runtime", "partitioner", "profiles", "providers", "graph"]
ENGINES = {"onnxruntime", "onnxruntime_ep_webgpu", "openvino", "wgpu"}


def imports(source):
    """Each dotted name that the code imports when it runs, with its line. Relative ones start with a dot."""
    pending = [ast.parse(source)]
    while pending:
        node = pending.pop()
        match node:
            case ast.If(test=ast.Name(id="TYPE_CHECKING")):
                # Annotations may name an engine's types, but may no more look upwards than code may.
                for name, line in imports(ast.Module(node.body, [])):
                    if name.split(".")[0] not in ENGINES:
                        yield name, line
                pending.extend(node.orelse)
                continue
            case ast.Import(names=names):
                yield from ((alias.name, node.lineno) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((f"{'.' * level}{module or ''}.{alias.name}", node.lineno) for alias in names)
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield name, node.lineno
        pending.extend(ast.iter_child_nodes(node))


def fault(layer, name):
    """Why the layer may not import the name, or `None` if it may."""
    package, inner, *_ = [*name.split("."), ""]
    if package == "" or package in LAYERS:
        return "imports are absolute and start with `trivium`"
    if package in ENGINES and layer != "providers":
        return "only providers/ imports an engine"
    if package == "trivium":
        target = inner if inner in LAYERS else "api"
        if LAYERS.index(target) < LAYERS.index(layer):
            return f"{target}/ is above {layer}/"
    return None


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_keep_to_the_layers(layer):
    files = sorted((ROOT / layer).rglob("*.py"))
    assert files
    faults = [
        f"{path.relative_to(ROOT)}:{line} imports {name}: {reason}"
        for path in files
        for name, line in imports(path.read_bytes())
        if (reason := fault(layer, name))
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("layer", "source", "allowed"),
    [
        ("tuner", "from trivium.graph.model import Model", True),
        ("graph", "from trivium import graph", True),
        ("providers", "import openvino.properties", True),
        ("api", "if TYPE_CHECKING:\n import wgpu", True),
        ("graph", "import trivium", False),
        ("graph", "from trivium import compile", False),
        ("graph", "def late():\n from trivium import providers", False),
        ("profiles", "if TYPE_CHECKING:\n from trivium.partitioner.plan import Plan", False),
        ("graph", "from . import model", False),
        ("api", "import graph.model", False),
        ("tuner", "from onnxruntime import InferenceSession", False),
        ("api", "importlib.import_module('wgpu')", False),
    ],
)
def test_the_check_tells_allowed_imports_from_forbidden_ones(layer, source, allowed):
    assert all(fault(layer, name) is None for name, _ in imports(source)) == allowed


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Those that the code defines, and those that it takes from elsewhere, each with its line."""
    defined, taken = set(), []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                defined.add(name)
            case ast.Attribute(attr=name):
                taken.append((name, node.lineno))
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr"), args=[_, ast.Constant(value=str(name)), *_]
            ):
                taken.append((name, node.lineno))
            case ast.ImportFrom(module=str(module), names=names) if module.startswith("trivium"):
                taken += [
                    (name, node.lineno) for name in (*module.split("."), *(each.name for each in names))
                ]
    return set(filter(is_private, defined)), [each for each in taken if is_private(each[0])]


def trespasses(sources):
    """Each use of a private name that its own folder does not define, and that another one does.

    `sources` are by path. The folders under `api/` count apart from its files, so that none reaches into a
    `Graph` or a `Context`.
    """
    folders = {
        path: path.parts[0] + "/*" * (path.parts[0] == "api" and len(path.parts) > 2) for path in sources
    }
    found = {path: private_names(source) for path, source in sources.items()}
    owners = defaultdict(set)
    for path, (defined, _) in found.items():
        for name in defined:
            owners[name].add(folders[path])
    return [
        f"{path}:{line} uses {name}, which is private to {min(owners[name])}/"
        for path, (_, taken) in found.items()
        for name, line in taken
        if owners[name] and folders[path] not in owners[name]
    ]


def test_no_layer_reaches_into_the_private_names_of_another():
    paths = [path for folder in (*LAYERS, "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    faults = trespasses({path.relative_to(ROOT): path.read_bytes() for path in paths})
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("path", "source", "allowed"),
    [
        ("scheduler/other.py", "table._fixed.clear()", True),
        ("api/cli/run.py", "session._sess.run()", True),
        ("api/cli/run.py", "graph._scheduler.run()", False),
        ("api/compiled.py", "scheduler.table._fixed", False),
        ("tuner/tuner.py", "getattr(table, '_fixed')", False),
        ("api/context.py", "from trivium.scheduler.table import _ROOM", False),
    ],
)
def test_the_check_tells_a_trespass_from_a_folders_own_business(path, source, allowed):
    sources = {
        Path("scheduler/table.py"): "_ROOM = 8\ndef clear(self): self._fixed = {}",
        Path("api/graph.py"): "def close(self): self._scheduler = None",
    }
    assert (not trespasses(sources | {Path(path): source})) == allowed


def test_importing_trivium_loads_no_engine(tmp_path):
    script = "import sys, trivium; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    loaded = set(result.stdout.split())
    assert "trivium" in loaded, result.stderr
    assert not loaded & {*ENGINES, "ray", "huggingface_hub"}


def test_no_script_shadows_a_library():
    """Python puts a script's own folder first on the path."""
    scripts = {path.stem for folder in ("benchmarks", "examples") for path in (ROOT / folder).glob("*.py")}
    assert not scripts & {*sys.stdlib_module_names, *ENGINES, "numpy", "onnx", "piper", "ray", "trivium"}
    assert not (ROOT / "trivium").exists()
