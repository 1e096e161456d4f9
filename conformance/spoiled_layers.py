"""Spoils each layer of the MLPerf models in turn. `nnkiln.compare` must rank that layer first."""

import argparse
import sys
from pathlib import Path

import numpy as np

import nnkiln

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.outside import shared
from support.spoiling import DAMAGE, photos, scrambled, spoilable, spoiled


def mlperf(name):
    return nnkiln.load(shared(f"models/mlperf_{name}.tflite"))


def resnet():
    return mlperf("resnet_f32"), mlperf("resnet_int8"), photos(32, 255)


def own_resnet():
    model, samples = mlperf("resnet_f32"), photos(32, 255)
    return model, nnkiln.quantize(model, samples), samples


def wake_word():
    return mlperf("vww_f32"), mlperf("vww_int8"), photos(96, 1)


def own_wake_word():
    """Its channels are equalised."""
    model, samples = mlperf("vww_f32"), photos(96, 1)
    flipped = [samples, samples[:, ::-1], samples[:, :, ::-1], samples[:, ::-1, ::-1]]
    return model, nnkiln.quantize(model, np.concatenate(flipped)), samples


def keyword():
    """MLPerf has no float file of this model."""
    sample = np.load(shared("models/inputs/mlperf_kws_sample_int8.npy"))
    return mlperf("kws_int8"), mlperf("kws_int8"), [sample.reshape(1, 49, 10, 1)]


CASES = {case.__name__: case for case in (resnet, own_resnet, wake_word, own_wake_word, keyword)}


def misses(name, target):
    a, b, samples = CASES[name]()
    trials = [(index, kind) for kind in DAMAGE for index in spoilable(b, kind)]
    missed = 0
    for index, kind in trials:
        found = nnkiln.compare(a, scrambled(spoiled(b, index, kind)), samples, target=target)
        ranked = [found.layers[each] for each in found.ranking]
        if not ranked or ranked[0].node != index:
            missed += 1
            worst = ", ".join(f"{x.node} ({x.own.error:.3f})" for x in ranked[:3])
            print(f"{name}: layer {index}, {kind}: the ranking begins {worst}", flush=True)
    print(f"{name}: {len(trials) - missed} of {len(trials)} ranked first", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--target", default="reference")
    args = parser.parse_args()
    return 1 if sum(misses(name, args.target) for name in args.cases or CASES) else 0


if __name__ == "__main__":
    sys.exit(main())
