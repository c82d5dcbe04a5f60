"""What tests need to know of a graph beyond its public interface."""

from trivium.compiled import scheduler_of
from trivium.reports.explanation import of_graph
from trivium.scheduler.worker import WORKER


def explanation(graph, spans=()):
    return of_graph(scheduler_of(graph), spans)


def outcomes(graph):
    """What became of each candidate, by its name."""
    return {row.label: row.outcome for row in explanation(graph).race}


def table(graph):
    return scheduler_of(graph)._table


def settle():
    """Let the background worker do all that it can afford."""
    WORKER.wait()
