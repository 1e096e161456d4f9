"""Links what `nnkiln.build` wrote for this machine into a C program, and runs it."""

import subprocess

import numpy as np

from nnkiln.layers.table import core_dtype

WARNINGS = ["-Wall", "-Wextra", "-pedantic", "-Werror"]

_RUNNER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "{name}.h"

int main(int count, char **words) {{
    void *arena;
    if (count != 2 || posix_memalign(&arena, 8 * {name}_ARENA_ALIGN, {name}_ARENA_BYTES)) return 1;
    memset(arena, 0xA5, {name}_ARENA_BYTES);
    {name}_init(arena);
    for (int turns = atoi(words[1]); turns; turns--) {{
        {reads}
        int32_t status = {name}_run(arena);
        fwrite(&status, 4, 1, stdout);
        {writes}
    }}
    return 0;
}}
"""
_READ = "if (fread({0}_input_{1}(arena), 1, {0}_INPUT_{1}_BYTES, stdin) != {2}) return 1;"
_WRITE = "fwrite({0}_output_{1}(arena), 1, {0}_OUTPUT_{1}_BYTES, stdout);"


def linked(source, *reports, compiler=("gcc", "-std=gnu99")):
    """The path of a program that is made of `source` and the builds, with no maths library."""
    folder = reports[0].files[0].parent
    main, program = folder / "main.txt", folder / "program"
    main.write_text(source)
    language = "c++" if "++" in " ".join(compiler) else "c"
    files = [report.files[1] for report in reports]
    command = [*compiler, *WARNINGS, "-x", language, main, "-x", "none", *files, "-o", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return program


def run_in_turn(report, feeds):
    """The status and the outputs of a run on each list of inputs, all in one arena."""
    name = report.name
    reads = "\n".join(_READ.format(name, k, x.nbytes) for k, x in enumerate(feeds[0]))
    writes = "\n".join(_WRITE.format(name, k) for k in range(len(report.outputs)))
    program = linked(_RUNNER.format(name=name, reads=reads, writes=writes), report)
    given = b"".join(x.tobytes() for inputs in feeds for x in inputs)
    done = subprocess.run([program, str(len(feeds))], input=given, capture_output=True, check=True)
    fields = [(f"y{k}", core_dtype(y.dtype), y.shape) for k, y in enumerate(report.outputs)]
    turns = np.frombuffer(done.stdout, [("status", np.int32), *fields])
    return [(int(turn["status"]), [turn[field] for field, *_ in fields]) for turn in turns]
