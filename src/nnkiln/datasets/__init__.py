"""Data sets for calibrating and comparing: folders, NumPy files and iterables, all streamed."""

from nnkiln.datasets.samples import (
    DataSet,
    Sample,
    Samples,
    SampleSource,
    load_samples,
    open_samples,
)
from nnkiln.datasets.truth import read_truth
from nnkiln.input_files.fitting import Preparation

__all__ = [
    "DataSet",
    "Preparation",
    "Sample",
    "SampleSource",
    "Samples",
    "load_samples",
    "open_samples",
    "read_truth",
]
