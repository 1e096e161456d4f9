"""Runs kmodel files in nncase's simulator. This is the only part that needs nncase's Python.

Each line of standard input is a folder with model.kmodel and inputs.npz. It gets an outputs.npz,
and the answer is a line on standard output. Bad code may kill this process.
"""

import sys
from pathlib import Path

import nncase
import numpy as np


def run(folder: Path) -> None:
    data = (folder / "model.kmodel").read_bytes()  # the simulator does not copy it
    simulator = nncase.Simulator()
    simulator.load_model(data)
    with np.load(folder / "inputs.npz") as file:
        inputs = list(file.values())
    for index, x in enumerate(inputs):
        simulator.set_input_tensor(index, nncase.RuntimeTensor.from_numpy(x))
    simulator.run()
    outputs = [simulator.get_output_tensor(i).to_numpy() for i in range(simulator.outputs_size)]
    np.savez(folder / "outputs.npz", *outputs)


for line in sys.stdin:
    try:
        run(Path(line.rstrip("\n")))
    except RuntimeError as error:
        print("answer: fails:", error, flush=True)
    else:
        print("answer: ran", flush=True)
