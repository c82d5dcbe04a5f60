"""Runs the pipeline partitioner on placement problems in the format of msr-fiddle/dnn-partitioning.

With FILE it prints that problem's stages. Without, it holds those in ../shared/placement-graphs against
the optima of their authors' exact program (Tarnawski et al., NeurIPS 2020).
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

from trivium.graph.errors import DataError, TriviumError
from trivium.partitioner.pipeline.balance import balance
from trivium.partitioner.pipeline.stages import PipelineProblem, Worker
from trivium.partitioner.problem import Task

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "placement-graphs"
OPTIMA = {
    "bert24-layers": 17.790,
    "resnet50-layers": 33.775,
    "bert3-operators": 27.919,
    "bert12-operators": 147.478,
}


def read(path):
    """The problem in a file, and the node id for each task's name."""
    try:
        return convert(json.loads(Path(path).read_bytes()))
    except OSError as error:
        raise DataError(f"cannot read {str(path)!r}: {error.strerror}. Check the path.") from error
    except KeyError as error:
        raise DataError(f"{str(path)!r} is not a placement problem: it lacks {error}.") from error
    except (ValueError, TypeError) as error:
        raise DataError(f"{str(path)!r} is not a placement problem: {error}.") from error


def convert(document):
    ids = {str(node["id"]): node["id"] for node in document["nodes"]}
    if len(ids) < len(document["nodes"]):
        raise ValueError("two nodes have the same id")
    reads, copies = defaultdict(dict), {}
    for edge in document["edges"]:
        source, target = str(edge["sourceId"]), str(edge["destId"])
        if source not in ids or target not in ids:
            raise ValueError(f"the edge from {source} to {target} names a node that is not listed")
        reads[target][source] = None
        copies[source] = max(copies.get(source, 0.0), float(edge["cost"]))
    tasks, sizes, classes = [], {}, defaultdict(list)
    for name, node in zip(ids, document["nodes"], strict=True):
        costs = {"cpu": float(node["cpuLatency"])}
        if node.get("supportedOnFpga", True):
            costs["accelerator"] = float(node["fpgaLatency"])
        weight = f"weights of {name}"
        sizes[weight] = float(node["size"])
        tasks.append(Task(name, tuple(reads[name]), (name,), costs, (weight,)))
        if node.get("colorClass") is not None:
            classes[node["colorClass"]].append(name)
    memory = float(document["maxSizePerFPGA"])
    workers = [
        Worker(f"accelerator {index}", "accelerator", memory, receive=copies, send=copies)
        for index in range(int(document["maxFPGAs"]))
    ]
    workers += [Worker(f"cpu {index}", "cpu") for index in range(int(document["maxCPUs"]))]
    return PipelineProblem(tuple(tasks), tuple(workers), sizes, tuple(map(tuple, classes.values()))), ids


def show(path, as_json):
    problem, ids = read(path)
    stages = balance(problem)
    if as_json:
        listed = [{"device": each.worker.kind, "nodes": [ids[n] for n in each.operations]} for each in stages]
        print(json.dumps({"stages": listed}))
        return
    for stage in stages:
        print(f"{stage.worker.name:<16}{len(stage.operations):>6} nodes   load {stage.load:.3f}")
    print(f"largest load {max((stage.load for stage in stages), default=0):.3f}")


def compare(as_json):
    import harness

    report = harness.Report("Pipeline placement", as_json)
    paths = sorted(FOLDER.glob("*.json"))
    if not paths:
        report.unmeasurable("largest load / optimum", "../shared/placement-graphs is absent")
    for path in paths:
        start = time.perf_counter()
        load = max(stage.load for stage in balance(read(path)[0]))
        report.add(f"{path.stem}: time", time.perf_counter() - start, unit="s", at_most=10)
        if path.stem in OPTIMA:
            report.add(f"{path.stem}: largest load / optimum", load / OPTIMA[path.stem], at_most=1.02)
        else:
            report.add(f"{path.stem}: largest load", load, unit="", note="no known optimum")
    report.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", metavar="FILE", help="a placement problem")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args()
    try:
        if arguments.file is None:
            compare(arguments.json)
        else:
            show(arguments.file, arguments.json)
    except TriviumError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
