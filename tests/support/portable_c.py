"""Compiles many graphs as one C program, in which each has an arena of exactly its size."""

import subprocess
from dataclasses import replace

import numpy as np

from nnkiln.ir.types import UINT8
from nnkiln.targets.native.code.c_text import print_source
from nnkiln.targets.native.devices import PORTABLE_C
from nnkiln.targets.native.firmware.image import device_image
from support.outside import tool

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-Wconversion", "-Wshadow"]
SANITIZED = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
POISON = 0xFF

_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "graphs.h"

static uint8_t *received(size_t size)
{
    uint8_t *memory = malloc(size ? size : 1);
    if (fread(memory, 1, size, stdin) != size) exit(2);
    return memory;
}

static void run(int32_t graph(uint8_t *, uint8_t *, uint8_t *), size_t weight_bytes, size_t size)
{
    uint8_t *weights = received(weight_bytes), *arena = received(size);
    int32_t status = graph(weights, arena, NULL);
    fwrite(&status, sizeof status, 1, stdout);
    fwrite(arena, 1, size, stdout);
    free(weights);
    free(arena);
}

int main(void)
{
%s
    return 0;
}
"""


def compile_c(compiler, *arguments):
    done = subprocess.run([tool(compiler), *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]


class Batch:
    def __init__(self, folder, graphs, most_bytes=None):
        self.folder, self.graphs = folder, graphs
        self.images = [device_image(graph, PORTABLE_C, most_bytes) for graph in graphs]
        functions, entries, calls = [], [], []
        for number, image in enumerate(self.images):
            *kernels, entry = image.functions
            name = f"graph_{number}"
            signature = entry.signature.replace(entry.name, name)
            entries.append(replace(entry, name=name, signature=signature))
            functions += [*kernels, entries[-1]]
            calls.append(f"    run({name}, {image.weights.nbytes}, {image.arena_bytes});")
        exported = [entry.name for entry in entries]
        self.source = folder / "graphs.c"
        self.source.write_text(print_source(functions, exported, {}, 8, "graphs.h"))
        prototypes = "".join(f"{entry.signature};\n" for entry in entries)
        (folder / "graphs.h").write_text(f"#include <stdint.h>\n{prototypes}")
        (folder / "main.c").write_text(_MAIN % "\n".join(calls))

    def run(self, inputs, compiler, *flags):
        """For each graph, its outputs or the message of its failure."""
        program = self.folder / "program"
        compile_c(compiler, *STRICT, *flags, self.source, self.folder / "main.c", "-o", program)
        sent = b"".join(map(_memory, self.images, inputs))
        done = subprocess.run([program], input=sent, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()[:4000]
        results, position = [], 0
        for graph, image in zip(self.graphs, self.images, strict=True):
            (status,) = np.frombuffer(done.stdout, np.int32, 1, position)
            outputs = [
                np.frombuffer(done.stdout, y.dtype, y.type.size, position + 4 + at).reshape(y.shape)
                for y, at in zip(graph.outputs, image.outputs, strict=True)
            ]
            results.append(image.failures[status - 1] if status else outputs)
            position += 4 + image.arena_bytes
        return results


def _memory(image, inputs):
    arena = np.full(image.arena_bytes, POISON, UINT8)
    for offset, array in (*image.variables.items(), *zip(image.inputs, inputs, strict=True)):
        arena[offset : offset + array.nbytes] = np.frombuffer(array.tobytes(), UINT8)
    return image.weights.tobytes() + arena.tobytes()
