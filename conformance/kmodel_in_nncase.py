"""Has the simulators of nncase 1.0 and 1.9 run the kmodel files that nnkiln writes.

Whole models are compared with LiteRT. Small cases of every core op are compared with the reference.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import nnkiln  # noqa: E402
from nnkiln.targets.machine import Options  # noqa: E402
from nnkiln.targets.stackvm import container  # noqa: E402
from nnkiln.targets.stackvm.compiler import write  # noqa: E402
from nnkiln.targets.stackvm.compiler.rewriting import rewrite  # noqa: E402
from nnkiln.targets.stackvm.instructions import instruction_set  # noqa: E402
from support import stackvm_cases  # noqa: E402

DIALECTS = ("1.0", "1.9")
MODELS = (
    *("mlperf_ad_f32", "mlperf_resnet_f32", "mlperf_resnet_large_f32", "mlperf_vww_f32"),
    "mobilenet_v1_025_224_f32",
)
TOLERANCE = 1e-4  # of an output's largest magnitude
MOST_SECONDS = 300


class SimulatorError(Exception):
    pass


class Simulator:
    """A child process, which is started again after a crash."""

    def __init__(self, dialect: str, folder: Path) -> None:
        self.dialect, self.folder, self.child = dialect, folder, None

    def run(self, data: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        (self.folder / "model.kmodel").write_bytes(data)
        np.savez(self.folder / "inputs.npz", *inputs)
        if (answer := self._ask()) != "ran":
            self.close()
            raise SimulatorError(answer)
        with np.load(self.folder / "outputs.npz") as outputs:
            return list(outputs.values())

    def _ask(self) -> str:
        if not self.child:
            python = HERE.parent / f".conformance/nncase-{self.dialect}/bin/python"
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            self.child = subprocess.Popen([python, HERE / "nncase_child.py"], text=True, **pipes)
        watchdog = threading.Timer(MOST_SECONDS, self.child.kill)
        watchdog.start()
        print(self.folder, file=self.child.stdin, flush=True)
        answers = (line for line in self.child.stdout if line.startswith("answer: "))
        answer = next(answers, "crashes or hangs").removeprefix("answer: ").strip()
        watchdog.cancel()
        return answer

    def close(self) -> None:
        if self.child:
            self.child.communicate()
        self.child = None


def with_byte_ports(data: bytes) -> bytes:
    """nncase's Python passes only some types and shapes. The code does not look at either."""
    model = container.read(data)
    inputs, outputs = (
        tuple(replace(port, datatype="u8", size=n, shape=(n,)) for port, n in _sized(ports))
        for ports in (model.entry.inputs, model.entry.outputs)
    )
    function = replace(model.entry, inputs=inputs, outputs=outputs)
    module = replace(model.modules[0], functions=(function,))
    return container.write(replace(model, modules=(module,)))


def _sized(ports: Sequence[container.Port]) -> Iterator[tuple[container.Port, int]]:
    return ((port, max(port.size, 1)) for port in ports)


def instruction_forms(data: bytes, dialect: str) -> set[str]:
    """Each instruction with the words of its enumerations."""
    code = container.read(data).modules[0].section(".text")
    return {
        " ".join(
            [
                each.opcode.name,
                *(
                    x
                    for name, x in each.operands.items()
                    if isinstance(x, str) and name != "target"
                ),
            ]
        )
        for each in instruction_set(dialect).decode(code)
    }


def check_cases(simulator: Simulator, pattern: str) -> int:
    counts, forms = Counter(), set()
    for case in (*stackvm_cases.OPS, *stackvm_cases.GRAPHS):
        if not re.search(pattern, case.name):
            continue
        try:
            written = write(case.graph, case.graph, Options(simulator.dialect))
        except nnkiln.UnsupportedError:
            counts["refused"] += 1
            continue
        inputs = [np.frombuffer(x.tobytes() or b"\0", np.uint8) for x in case.inputs]
        try:
            found = simulator.run(with_byte_ports(written.data), inputs)
            outputs = [
                raw[: y.type.nbytes].view(y.dtype).reshape(y.shape)
                for raw, y in zip(found, case.graph.outputs, strict=True)
            ]
            fault = stackvm_cases.fault(case, outputs, bool(written.notes))
        except SimulatorError as error:
            fault = str(error)
        if fault:
            print(f"{simulator.dialect} {case}: {fault}", flush=True)
        else:
            forms |= instruction_forms(written.data, simulator.dialect)
        counts["wrong" if fault else "approximated" if written.notes else "right"] += 1
    print(f"{simulator.dialect} cases: {dict(counts)}, with {len(forms)} forms of instructions")
    return counts["wrong"]


def litert_call(path: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    litert.allocate_tensors()
    rng, inputs = np.random.default_rng(0), []
    for detail in litert.get_input_details():
        inputs.append(rng.random(detail["shape"]).astype(detail["dtype"]))
        litert.set_tensor(detail["index"], inputs[-1])
    litert.invoke()
    return inputs, [litert.get_tensor(detail["index"]) for detail in litert.get_output_details()]


def check_file(
    simulator: Simulator, name: str, data: bytes, inputs: list[np.ndarray], wanted: list[np.ndarray]
) -> bool:
    try:
        pairs = list(zip(simulator.run(data, inputs), wanted, strict=True))
    except SimulatorError as error:
        print(f"{simulator.dialect} {name}: {error}")
        return False
    if any((got.dtype, got.shape) != (y.dtype, y.shape) for got, y in pairs):
        print(f"{simulator.dialect} {name}: the outputs have other types")
        return False
    error = np.max([np.abs(got - y).max() / np.abs(y).max() for got, y in pairs])
    print(f"{simulator.dialect} {name}: {error:.1e}", flush=True)
    return bool(error <= TOLERANCE)


def check_models(simulator: Simulator, shared: Path, pattern: str) -> int:
    failures, path = 0, simulator.folder / "written.kmodel"
    for name in filter(re.compile(pattern).search, MODELS):
        source = shared / f"models/{name}.tflite"
        nnkiln.load(source).save(path, dialect=simulator.dialect)
        failures += not check_file(simulator, name, path.read_bytes(), *litert_call(source))
    return failures


def check_rewritten(simulator: Simulator, shared: Path, pattern: str) -> int:
    """Files that other releases of nncase wrote must give the outputs that those recorded."""
    failures = 0
    for path in sorted(shared.glob("samples/kmodel/*.kmodel")):
        name = f"{path.stem}, rewritten"
        if not re.search(pattern, name):
            continue
        try:
            data = rewrite(path.read_bytes(), Options(), Options(simulator.dialect)).data
        except nnkiln.UnsupportedError as error:
            print(f"{simulator.dialect} {name}: refused, with {len(error.blockers)} blockers")
            continue
        inputs, outputs = (
            [np.load(file) for file in sorted(path.parent.glob(f"{path.stem}.{side}*.npy"))]
            for side in ("in", "out")
        )
        failures += not check_file(simulator, name, data, inputs, outputs)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the names that match")
    parser.add_argument("--shared", type=Path, default=HERE.parents[1] / "shared")
    options = parser.parse_args()
    failures = 0
    for dialect in DIALECTS:
        with tempfile.TemporaryDirectory() as folder:
            simulator = Simulator(dialect, Path(folder))
            failures += check_cases(simulator, options.pattern)
            failures += check_models(simulator, options.shared, options.pattern)
            failures += check_rewritten(simulator, options.shared, options.pattern)
            simulator.close()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
