"""The runner of the docs' commands must notice a page that is wrong."""

import pytest

from support.markdown import run_page, run_page_quickly


@pytest.fixture
def run(tmp_path):
    def call(*blocks, **options):
        page = tmp_path / "page.md"
        page.write_text("".join(f"Text.\n\n```{info}\n{body}\n```\n" for info, body in blocks))
        return [output for _, output in run_page(page, tmp_path, **options)]

    return call


def test_blocks_share_a_shell_and_their_files(run):
    outputs = run(
        ("sh", "mkdir inner\ncd inner\nword=kept"),
        ("c file=a.c", "$word 'as typed'"),
        ("sh skip", "false"),
        ("text", "false"),
        ("python", "print(open('../inner/a.c').read().strip())"),
        ("console", "$ echo $word \\\n    on\nkept   on\n$ seq 5\n1\n...\n5"),
    )
    assert outputs == ["", "", "$word 'as typed'\n", "kept on\n", "1\n2\n3\n4\n5\n"]


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (("sh", "false\ntrue"), "page.md:4: false"),
        (("sh", "false | cat"), "status 1"),
        (("python", "1 / 0"), "ZeroDivisionError"),
        (("console", "$ true\n$ echo 1.5 dB\n2.5 dB"), "page.md:5: echo"),
        (("text", "nothing to run"), "no commands"),
    ],
)
def test_a_wrong_page_fails(run, block, cause):
    with pytest.raises(AssertionError, match=cause):
        run(block)


def test_figures_may_be_left_open_but_not_words(run):
    assert run(("console", "$ echo int8 -1,000.5\nint8 2"), any_figures=True) == ["int8 -1,000.5\n"]
    with pytest.raises(AssertionError, match="but shows"):
        run(("console", "$ echo int8 1\nint16 1"), any_figures=True)


@pytest.mark.parametrize(
    ("block", "error", "cause"),
    [
        ("sh\nnnkiln inspect absent.tflite", AssertionError, "status 2"),
        ("sh\nnnkiln --help | false", AssertionError, "status 1"),
        ("console\n$ nnkiln --help\nsomething else", AssertionError, "but shows"),
        ("python\n1 / zero", ZeroDivisionError, "zero"),
    ],
)
def test_a_wrong_page_fails_in_this_process_too(tmp_path, block, error, cause):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(error, match=cause):
        run_page_quickly(page, tmp_path, preamble="zero = 0\n")
