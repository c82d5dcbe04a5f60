"""Topological orders and contraction of graphs whose nodes are the numbers from zero."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence

Edges = Sequence[Sequence[int]]
"""The neighbours of each node in one direction."""


def reverse(edges: Edges) -> list[list[int]]:
    result: list[list[int]] = [[] for _ in edges]
    for node, neighbours in enumerate(edges):
        for neighbour in neighbours:
            result[neighbour].append(node)
    return result


def sort_by(successors: Edges, rank: Sequence[float]) -> list[int]:
    """Always take the ready node of lowest rank. Nodes on or after a cycle are left out."""
    waiting = [0] * len(successors)
    for neighbours in successors:
        for neighbour in neighbours:
            waiting[neighbour] += 1
    ready = [(rank[node], node) for node, count in enumerate(waiting) if not count]
    heapq.heapify(ready)
    order: list[int] = []
    while ready:
        node = heapq.heappop(ready)[1]
        order.append(node)
        for neighbour in successors[node]:
            waiting[neighbour] -= 1
            if not waiting[neighbour]:
                heapq.heappush(ready, (rank[neighbour], neighbour))
    return order


def depth_first(predecessors: Edges, rank: Sequence[float]) -> list[int]:
    """Put each node straight after what it needs, lowest rank first, which keeps branches in one piece."""
    needed = {neighbour for neighbours in predecessors for neighbour in neighbours}
    key = rank.__getitem__
    ends = sorted((node for node in range(len(predecessors)) if node not in needed), key=key)
    return _post_order(predecessors, ends, key)


def _post_order(edges: Edges, roots: Sequence[int], key: Callable[[int], float] | None = None) -> list[int]:
    """Nodes as a depth-first walk leaves them. It takes the roots in turn, and neighbours by lowest key."""
    stack = list(reversed(roots))
    seen = [False] * len(edges)
    order: list[int] = []
    while stack:
        node = stack.pop()
        if node < 0:
            order.append(~node)
        elif not seen[node]:
            seen[node] = True
            stack.append(~node)
            neighbours = edges[node]
            stack.extend(sorted(neighbours, key=key, reverse=True) if len(neighbours) > 1 else neighbours)
    return order


def contract(successors: Edges, together: Iterable[Sequence[int]]) -> list[list[int]]:
    """The smallest sets that keep each of `together` whole and form no cycle, in an order that can run."""
    edges = [list(neighbours) for neighbours in successors]
    for nodes in together:
        for index, node in enumerate(nodes):
            edges[nodes[index - 1]].append(node)
    component = _strong_components(edges)
    members: list[list[int]] = [[] for _ in range(max(component, default=-1) + 1)]
    between: list[list[int]] = [[] for _ in members]
    for node, own in enumerate(component):
        members[own].append(node)
        between[own].extend(component[other] for other in successors[node] if component[other] != own)
    return [members[index] for index in sort_by(between, [nodes[0] for nodes in members])]


def _strong_components(edges: Edges) -> list[int]:
    """Kosaraju's algorithm, without recursion."""
    backward = reverse(edges)
    component = [-1] * len(edges)
    count = 0
    for root in reversed(_post_order(edges, range(len(edges)))):
        if component[root] >= 0:
            continue
        stack = [root]
        while stack:
            node = stack.pop()
            if component[node] < 0:
                component[node] = count
                stack.extend(backward[node])
        count += 1
    return component
