"""Adding nodes to an ONNX graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


class Nodes:
    """Rewrites a graph in order. `nodes.Add(x, 1.0)` appends that operator and gives its output's name.

    An input is a tensor's name, or numbers, which become a constant. Keywords are the operator's attributes.
    """

    def __init__(self, proto: Any, prefix: str) -> None:
        self.graph, self.prefix = proto.graph, prefix
        self._nodes: list[Any] = []

    def rewrite(self, visit: Callable[[Any], None]) -> None:
        """Show `visit` each node, which it may change. What it adds goes in front of that node."""
        for node in self.graph.node:
            visit(node)
            self._nodes.append(node)
        needed, kept = {output.name for output in self.graph.output}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(_inputs(node))
                kept.append(node)
        del self.graph.node[:], self.graph.value_info[:]
        self.graph.node.extend(reversed(kept))
        for index in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[index].name not in needed:
                del self.graph.initializer[index]

    def constant(self, values: Any) -> str:
        from onnx import numpy_helper

        values, name = np.asarray(values), f"{self.prefix}/constant_{len(self.graph.initializer)}"
        values = values.astype("int64" if values.dtype.kind == "i" else "float32", copy=False)
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        from onnx import helper

        def add(*inputs: Any, name: str = "", outputs: int = 1, **attributes: Any) -> Any:
            name = name or f"{self.prefix}/{operator}_{len(self._nodes)}"
            given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            results = [name, *(f"{name}_{index}" for index in range(1, outputs))]
            self._nodes.append(helper.make_node(operator, given, results, name, **attributes))
            return results if outputs > 1 else name

        return add

    def tokens(self, x: str, start: int, stop: int = 2**31 - 1, step: int = 1) -> str:
        """`x[:, start:stop:step]`."""
        return self.Slice(x, [start], [stop], [1], [step])


def _inputs(node: Any) -> list[str]:
    """With those that the branches of a condition or a loop read."""
    return [
        *node.input,
        *(name for each in node.attribute for inner in each.g.node for name in _inputs(inner)),
    ]
