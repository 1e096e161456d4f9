"""TOSA flatbuffers: every operator, control flow and variables."""

import functools

from fuzz import doors
from fuzz.formats import _tosa_graphs
from nnkiln.formats.tosa.reader import read_graph
from nnkiln.formats.tosa.writer import write_graph

CASES, QUICK_CASES = 6_000, 60
exercise = doors.exercise
seeds = functools.partial(_tosa_graphs.seeds, write_graph)
mutations = [_tosa_graphs.graph_mutation(read_graph, write_graph)]
