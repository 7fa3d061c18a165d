"""Runs compiled stages with another back end than Inductor, which would take minutes, and counts their graphs."""

import contextlib
import functools
from unittest import mock

import torch

from support.stages import generate, load_stages


@contextlib.contextmanager
def compiled_with(backend=lambda graph, _: graph.forward):
    """Inside, `torch.compile` uses this back end, and adds each graph to the list that this yields."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    torch.compiler.reset()
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=counting)):
        yield graphs
    torch.compiler.reset()


def serve_compiled(group, folder, requests, options):
    """For `rank_pool`: the number of graphs after each request, the results, and those of eager stages."""
    counts, results = [], []
    with compiled_with() as graphs:
        stages = load_stages(folder, group, compile=True, **options)
        for request in requests:
            results.append(generate(stages, request))
            counts.append(len(graphs))
    eager = load_stages(folder, group, **options)
    return counts, results, [generate(eager, request) for request in requests]
