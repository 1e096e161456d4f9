"""How close nnkiln's int8 models and ai-edge-quantizer's come to the float model, in dB.

Both tools get the same file and the same samples. LiteRT runs all three models on other inputs.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from common import model_files
from quantization_inputs import MAKERS

import nnkiln
from nnkiln.ir.graph import constant
from nnkiln.ir.module import Module, Signature
from nnkiln.probing import showing

ROOT = Path(__file__).resolve().parents[1]
PEER = ROOT / ".conformance" / "quantizer"
CALIBRATION_SAMPLES, HELD_OUT_SAMPLES = 100, 200
MOST_DB_WORSE = 0.5


def plain(model: nnkiln.Model) -> nnkiln.Model:
    """The main graph with float32 weights and one signature, as the peer needs it."""
    graph = model.graph
    stored = [node.output for node in graph.nodes if node.op == "DEQUANTIZE"]
    if stored:
        zeros = [np.zeros(x.shape, x.dtype) for x in graph.inputs]
        weights = nnkiln.compile(showing(model, stored), target="reference")(*zeros)
        folded = {x: constant(w, name=x.name) for x, w in zip(stored, weights, strict=True)}
        nodes = (n.reading(tuple(folded.get(x, x) for x in n.inputs)) for n in graph.nodes)
        graph = replace(graph, nodes=tuple(nodes)).pruned()
    inputs = {f"input_{at}": at for at in range(len(graph.inputs))}
    outputs = {f"output_{at}": at for at in range(len(graph.outputs))}
    signatures = {"serving_default": Signature(graph, inputs, outputs)}
    return replace(model, module=Module(graph, signatures))


def peer_file(source: Path, samples: list[np.ndarray]) -> Path:
    """The peer's result, which is kept for this model and these samples, as is its refusal."""
    key = hashlib.sha256(b"".join([source.read_bytes(), *(x.tobytes() for x in samples)]))
    out = PEER / "results" / f"{source.stem}-{key.hexdigest()[:16]}.tflite"
    refusal = out.with_suffix(".txt")
    if not out.exists() and not refusal.exists():
        out.parent.mkdir(exist_ok=True)
        packed = source.with_suffix(".npz")
        np.savez(packed, **{f"input_{at}": x for at, x in enumerate(samples)})
        child = Path(__file__).with_name("quantizer_child.py")
        command = [PEER / "bin" / "python", child, source, packed, out]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            refusal.write_text(done.stderr.strip().rpartition("\n")[2][:120])
    if refusal.exists():
        raise RuntimeError(refusal.read_text())
    return out


class InLiteRT:
    """A model that takes and gives real numbers, whatever its file's types."""

    def __init__(self, path: Path, kernels: OpResolverType) -> None:
        self.engine = Interpreter(str(path), experimental_op_resolver_type=kernels)
        self.engine.allocate_tensors()

    def __call__(self, arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        self.engine.reset_all_variables()
        for tensor, x in zip(self.engine.get_input_details(), arrays, strict=True):
            scale, zero_point = tensor["quantization"]
            if scale:
                x = np.clip(np.rint(x / scale) + zero_point, -128, 127)
            self.engine.set_tensor(tensor["index"], x.astype(tensor["dtype"]))
        self.engine.invoke()
        results = []
        for tensor in self.engine.get_output_details():
            scale, zero_point = tensor["quantization"]
            y = self.engine.get_tensor(tensor["index"]).astype(np.float64)
            results.append((y - zero_point) * (scale or 1))
        return results


def decibels(source: Path, files: list[Path], inputs: list[np.ndarray]) -> list[float]:
    """For each file, the mean over the outputs of their ratios of signal to noise."""
    exact = InLiteRT(source, OpResolverType.AUTO)
    models = [InLiteRT(file, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES) for file in files]
    signal = noise = 0
    for arrays in zip(*inputs, strict=True):
        expected = exact(arrays)
        signal += np.array([np.sum(y**2) for y in expected])
        noise += np.array(
            [
                [np.sum((a - b) ** 2) for a, b in zip(run(arrays), expected, strict=True)]
                for run in models
            ]
        )
    return list(np.mean(10 * np.log10(signal / noise), axis=1))


def measure(path: Path, folder: Path) -> float | None:
    """Prints the model's row. Returns how far ahead nnkiln is, if the peer can quantise it."""
    source, ours = folder / path.name, folder / "int8.tflite"
    try:
        plain(nnkiln.load(path)).save(source)
        model = nnkiln.load(source)
        samples = MAKERS[path.stem](model, 0, CALIBRATION_SAMPLES)
        theirs = peer_file(source, samples)
        InLiteRT(theirs, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    except (nnkiln.UnsupportedError, RuntimeError) as error:
        print(f"{path.stem} is left out: {error}", file=sys.stderr)
        return None
    start, trials = time.process_time(), []
    nnkiln.quantize(model, zip(*samples, strict=True), on_trial=trials.append).save(ours)
    seconds = time.process_time() - start
    held_out = MAKERS[path.stem](model, 1, HELD_OUT_SAMPLES)
    peer_db, our_db = decibels(source, [theirs, ours], held_out)
    kept = ", ".join(trial.step for trial in trials[1:] if trial.kept)
    print(f"| {path.stem} | {peer_db:.1f} | {our_db:.1f} | {kept} | {seconds:.0f} |", flush=True)
    return our_db - peer_db


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files or folders")
    paths = [path for path in model_files(parser.parse_args().models) if path.stem in MAKERS]
    print("| Model | ai-edge-quantizer, dB | nnkiln, dB | Steps kept | CPU seconds |")
    print("|---|--:|--:|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        leads = [lead for path in paths if (lead := measure(path, Path(folder))) is not None]
    closer = sum(lead > 0 for lead in leads)
    print(f"\nnnkiln is closer for {closer} of {len(leads)} models.")
    if 2 * closer <= len(leads) or min(leads) < -MOST_DB_WORSE:
        sys.exit(f"It must be closer for most, and never over {MOST_DB_WORSE} dB worse.")


if __name__ == "__main__":
    main()
