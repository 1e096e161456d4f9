"""Every page and every `--help`, followed as a new user would. The tutorial has its own test."""

import ast
import io
import re
import shlex
import tomllib
from contextlib import redirect_stdout
from functools import cache

import pytest

from nnkiln.cli import COMMANDS, main
from support.manual_files import ROOT, provide
from support.markdown import blocks_of, prose_of, run_command, run_page, run_page_quickly
from support.outside import tool

PATTERNS = ("*.md", "docs/**/*.md", "*/README.md", "src/**/*.md")
PAGES = sorted(
    {str(path.relative_to(ROOT)) for pattern in PATTERNS for path in ROOT.glob(pattern)}
    - {".pytest_cache/README.md"}
)

# What a page's Python takes for granted: two imports, and arrays that stand for the reader's data.
IMPORTS = "import numpy as np\nimport nnkiln\n"
ARRAYS = {
    "docs/litert.md": "features = np.zeros((1, 8, 8, 1), np.int8)\n",
    "docs/onnx.md": "x = np.ones((1, 3, 8, 8), np.float32)\n"
    "ids = mask = segments = np.ones((1, 5), np.int64)\n",
}
# The first must work exactly as typed, and the second registers an operator for its process.
IN_A_SHELL = {"README.md", "docs/custom-operators.md"}
TOOLS = {"docs/microcontrollers.md": ["cc"]}
PROGRAM_SUFFIXES = {".chip": ".tile", ".kmodel": ".kmodel", ".module": ".emod"}


@cache
def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks_in(page):
    return list(blocks_of(text_of(page)))


def is_report(block):
    return block.language == "text" and "report" in block.words


RUNNABLE = [
    page
    for page in PAGES
    if page != "docs/tutorial.md" and any(block.steps() for block in blocks_in(page))
]


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_commands_run(page, tmp_path, monkeypatch):
    for name in TOOLS.get(page, ()):
        tool(name)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Other tests run beside this one.
    blocks = blocks_in(page)
    provide(tmp_path, "".join(block.body for block in blocks if block.steps()))

    if page in IN_A_SHELL:
        results = run_page(ROOT / page, tmp_path, any_figures=True)
    else:
        results = run_page_quickly(ROOT / page, tmp_path, IMPORTS + ARRAYS.get(page, ""))

    # A report on a model that the test lacks must have the tables that the commands print.
    printed = [line.split() for _, output in results for line in output.splitlines()]
    for report in filter(is_report, blocks):
        headings = re.findall(r"^[A-Za-z ]+$", report.body, re.MULTILINE)
        assert headings
        assert all(heading.split() in printed for heading in headings)


@cache
def targets():
    return set(re.findall(r"^([a-z][\w-]*):", text_of("Makefile"), re.MULTILINE))


def check_make(words):
    if words[0] == "-C":
        assert (ROOT / words[1] / "Makefile").exists()
    else:
        assert words[0] in targets(), f"the Makefile has no target {words[0]}"


def check_pip(words):
    extras = tomllib.loads(text_of("pyproject.toml"))["project"]["optional-dependencies"]
    packages = {re.match(r"[\w-]+", each)[0] for extra in extras.values() for each in extra}
    projects = {f"{name}[{extra}]" for name in (".", "nnkiln") for extra in extras}
    assert words[0] == "install"
    assert set(words[1:]) <= {"-e", ".", *packages, *projects}


def check_apt(words):
    assert words[:2] == ["apt-get", "install"]
    assert set(words[2:]) <= set(text_of(".ci/run").split()), "CI does not install them"


def check_script(words):
    script = ROOT / words[0]
    if words[0] == "-m":
        package = words[1].replace(".", "/")
        script = ROOT / ("src" if package.startswith("nnkiln") else "") / package / "__main__.py"
    assert script.exists()
    for option in (word for word in words if word.startswith("--")):
        assert f'"{option}"' in script.read_text()


def check_activation(words):
    assert words == [".venv/bin/activate"]


@cache
def options_of(command):
    with redirect_stdout(io.StringIO()) as printed:
        main([command, "--help"])
    return set(re.findall(r"--[\w-]+", printed.getvalue()))


def check_nnkiln(words):
    if words != ["--help"]:
        assert words[0] in COMMANDS
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= options_of(words[0])


CHECKS = {
    "make": check_make,
    "pip": check_pip,
    "sudo": check_apt,
    "python": check_script,
    ".venv/bin/python": check_script,
    "source": check_activation,
    "nnkiln": check_nnkiln,
}


def check_block(block, folder):
    first_word = block.body.split()[0]
    if block.language == "sh":
        for line in filter(None, (shlex.split(line, True) for line in block.body.splitlines())):
            assert line[0] in CHECKS, f"nothing runs or checks {line[0]}"
            CHECKS[line[0]](line[1:])
    elif block.language == "python":
        statements = ast.parse(block.body).body
        imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
        exec(ast.unparse(imports), {})
    elif first_word in PROGRAM_SUFFIXES:
        text, program = folder / "example.s", folder / f"example{PROGRAM_SUFFIXES[first_word]}"
        text.write_text(block.body)
        assert main(["asm", str(text), "-o", str(program)]) == 0
        assert main(["check", str(program)]) == 0
    else:
        # targets/ascend/test_ranks.py provokes this one, and compares it with the page.
        assert first_word == "deadlock:", "nothing runs or checks this block"


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page}:{block.line}")
        for page in PAGES
        for block in blocks_in(page)
        if not block.steps() and not (is_report(block) and page in RUNNABLE)
    ],
)
def test_a_block_that_is_not_run_is_checked(block, tmp_path):
    check_block(block, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "```sh skip\nmake nothing\n```",
        "```sh skip\npip install .[nothing]\n```",
        "```sh skip\nnnkiln run --nothing\n```",
        "```sh skip\ncurl\n```",
        "```text\n.chip nothing\n```",
        "```bash\nnnkiln run\n```",
    ],
)
def test_a_wrong_or_unchecked_block_fails(text, tmp_path):
    (block,) = blocks_of(text)
    assert not block.steps()
    with pytest.raises(AssertionError):
        check_block(block, tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_no_block_escapes_by_being_indented(page):
    starts = re.findall(r"\n\n {4}.*|\n *(?:```|~~~).*", prose_of(text_of(page)))
    assert [line for line in starts if "─" not in line] == []  # A drawing has nothing to run.


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_the_prose_exist(page):
    for span in re.findall(r"`([^`]+)`", prose_of(text_of(page))):
        program, *words = span.split()
        if words and program in CHECKS:
            CHECKS[program]([word.strip("\"'") for word in words])


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", prose_of(text_of(page))):
        name, _, anchor = link.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), link
        assert not anchor or anchor in anchors_of(path), link


def test_the_lists_are_complete():
    for page in ROOT.glob("docs/*.md"):
        assert f"(docs/{page.name}" in text_of("README.md")
    for command in COMMANDS:
        assert f"[`nnkiln {command} " in text_of("docs/command-line.md")
    for target in targets():
        if target.startswith(("benchmark", "conformance")):
            index = "benchmarks" if target.startswith("benchmark") else "conformance"
            assert f"`make {target}`" in text_of(f"{index}/README.md")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_the_example_in_the_help_works(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main([*command.split(), "--help"])
    examples = capsys.readouterr().out.partition("example:\n")[2]
    provide(tmp_path, examples)
    assert examples.strip()
    for example in examples.strip().splitlines():
        assert run_command(example.partition(" > ")[0]) == 0, capsys.readouterr().err
