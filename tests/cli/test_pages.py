"""The pages of `inspect --html` and `compare --html`, in a real browser."""

import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

import nnkiln
from nnkiln.cli.pages import comparison_page, write_page
from nnkiln.comparison.report import Comparison, Difference, Layer, Output, Side
from nnkiln.demo import MODEL
from support import onnx_models
from support.outside import package, shared, tool
from support.tflite_models import Operator, Tensor, const, model, pack, unpack

HOSTILE = [
    "</script><script>document.title='taken'</script>",
    "<!--<script>",
    "\"'><img src=x onerror=\"document.title='taken'\">",
    "$script ${data} &amp; \\u003c",
    "long/" * 36 + "end",
]
ROWS = "#rows [role=row]"


@pytest.fixture(scope="module")
def browser():
    chromium = tool("chromium")
    with package("playwright.sync_api").sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def one_tab(browser):
    return browser.new_page()


@pytest.fixture
def opened(one_tab, tmp_path):
    """Opens page.html. It must log nothing, and ask for nothing but itself."""
    address, events = (tmp_path / "page.html").as_uri(), []
    listeners = {
        "console": lambda message: events.append(message.text),
        "pageerror": lambda error: events.append(error.stack),
        "request": lambda request: events.append(request.url),
    }
    for event, listener in listeners.items():
        one_tab.on(event, listener)

    def open_page(width=1440, scheme="light"):
        one_tab.set_viewport_size({"width": width, "height": 900})
        one_tab.emulate_media(color_scheme=scheme)
        one_tab.goto(address)
        return one_tab

    yield open_page
    for event, listener in listeners.items():
        one_tab.remove_listener(event, listener)
    was_opened = one_tab.url == address  # not by a test that is skipped
    assert set(events) == ({address} if was_opened else set())


@pytest.fixture
def inspected(cli, opened, tmp_path):
    def inspect(source, *words):
        if isinstance(source, bytes):
            (tmp_path / "model.tflite").write_bytes(source)
            source = "model.tflite"
        outcome = cli("inspect", source, "--html", "page.html", *words)
        assert outcome.status == 0, outcome.err
        return opened()

    return inspect


def column(page, number):
    return page.locator(f"{ROWS} > :nth-child({number})").all_text_contents()


def selection(page):
    """The layer that the table, the graph and the details agree on."""
    row = page.locator(f"{ROWS}[aria-selected=true]")
    position = row.get_attribute("id").removeprefix("row-")
    assert page.locator(".node.selected").get_attribute("data-position") == position
    title = page.text_content("#details-title")
    assert title.split() == row.locator("div").all_text_contents()[:2]
    return title


def data_in(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def graph_model(sources, names=()):
    """Custom operators, which are not compiled. Tensor 0 is the input, and n + 1 layer n's."""
    names = itertools.chain(names, (f"t{n}" for n in itertools.count(len(names))))
    tensors = [Tensor("float32", (2,), name=next(names)) for _ in range(len(sources) + 1)]
    operators = [
        Operator("CUSTOM", [tensors[x] for x in inputs], [y], custom_code="Mix")
        for inputs, y in zip(sources, tensors[1:], strict=True)
    ]
    return model(operators, tensors[:1])


def residual_blocks(layers):
    return [[n, n - 3] if n % 4 == 3 else [n] for n in range(layers)]


def test_the_table_sorts_by_numbers_and_by_text(inspected):
    page = inspected(MODEL)
    assert column(page, 1) == list("012345")
    page.get_by_role("button", name="MACs").click()
    # 8*8*32*9*16, 8*8*16*9 and 10*512
    assert column(page, 6)[:3] == ["295 k", "9.22 k", "5.12 k"]
    assert page.text_content("#bars-title") == "MACs by layer"
    page.get_by_role("button", name="MACs").click()
    assert column(page, 1)[3:] == ["4", "0", "1"]
    page.get_by_role("button", name="Layer").click()
    assert column(page, 2) == sorted(column(page, 2))


def test_the_filter_narrows_the_table_and_dims_the_graph(inspected):
    page = inspected(MODEL, "--no-timing")
    page.keyboard.type("/conv 32]")
    assert (column(page, 1), page.text_content("#count")) == (["1"], "1 of 6")
    assert page.locator(".node.dimmed").count() == 5
    page.fill("#filter", "(nothing")
    page.keyboard.press("Enter")
    assert column(page, 1) == []
    page.fill("#filter", "")
    assert (len(column(page, 1)), page.locator(".node.dimmed").count()) == (6, 0)


def test_mouse_and_keys_select_a_layer_everywhere(inspected):
    page = inspected(MODEL, "--no-timing")
    assert selection(page) == "1 CONV_2D"  # it has the most work
    page.click(".node[data-position='4']")
    assert selection(page) == "4 FULLY_CONNECTED"
    page.keyboard.press("ArrowUp")
    assert selection(page) == "3 RESHAPE"
    page.click("#row-0")
    details = page.inner_text("#details")
    assert re.search(rf"scale {1 / 255:.6g}\s+zero point -128", details)
    assert "16 channels on axis 0" in details
    assert re.search(r"padding\s+SAME", details)
    page.keyboard.press("End")
    assert selection(page) == "5 SOFTMAX"
    page.locator("#details .link").click()
    assert selection(page) == "4 FULLY_CONNECTED"
    page.click("#peak")
    peak = page.text_content("#peak").removeprefix("peak ")
    assert page.text_content("#arena-step").startswith(f"{peak} at kernel")
    page.press("#arena", "Home")
    assert "at kernel 1 of" in page.text_content("#arena-step")


def test_dragging_pans_and_keys_zoom(inspected):
    page = inspected(MODEL, "--no-timing")
    node = page.locator(".node[data-position='2'] rect")
    before = node.bounding_box()
    page.mouse.move(before["x"] + 20, before["y"] + 20)
    page.mouse.down()
    page.mouse.move(before["x"] + 50, before["y"] + 60)
    page.mouse.up()
    after = node.bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((30, 40), abs=1)
    assert selection(page) == "1 CONV_2D"
    page.keyboard.press("+")
    assert node.bounding_box()["width"] > 1.2 * before["width"]
    page.keyboard.press("0")
    assert node.bounding_box() == pytest.approx(before, abs=1)


def test_the_page_fits_a_narrow_window_and_follows_the_colour_scheme(inspected, opened):
    brightness = "() => +getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert inspected(MODEL, "--no-timing").evaluate(brightness) > 200
    page = opened(width=360, scheme="dark")
    assert page.evaluate(brightness) < 50
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    assert selection(page) == "1 CONV_2D"


def test_names_stay_text_and_blockers_are_shown(inspected):
    names = ["input", *HOSTILE, "line\u2028break\u202e"]
    page = inspected(graph_model([[n] for n in range(len(names) - 1)], names))
    assert column(page, 3) == [*HOSTILE, "line\\u2028break\\u202e"]
    for position, name in enumerate(HOSTILE):
        page.click(f"#row-{position}")
        assert name in page.text_content("#details")
    assert (page.title(), page.locator("script, img").count()) == ("model.tflite", 2)
    assert "Mix" in page.text_content("#notices")
    assert page.locator(".node").count() == len(names) - 1
    assert page.locator("#arena").count() == 0


def test_the_policy_allows_only_the_page_s_own_style_and_script(cli, tmp_path):
    cli("inspect", MODEL, "--html", "page.html", "--no-timing")
    text = (tmp_path / "page.html").read_text()
    policy = re.search(r'Content-Security-Policy" content="(.*?)"', text)[1]
    sources = dict(directive.split(maxsplit=1) for directive in policy.split("; "))
    assert sources["default-src"] == "'none'"
    assert all(re.fullmatch(r"'none'|'sha256-[\w+/=]+'", source) for source in sources.values())
    assert "://" not in text


def test_a_thousand_layers_are_all_within_reach(inspected):
    page = inspected(graph_model(residual_blocks(1000)))
    assert page.evaluate("() => document.querySelectorAll('*').length") < 1000
    page.press("#table", "End")
    assert selection(page) == "999 CUSTOM"
    page.fill("#filter", "t618")
    page.keyboard.press("Enter")
    assert selection(page) == "617 CUSTOM"


def test_edges_that_are_too_many_to_route_show_on_selection(inspected):
    page = inspected(graph_model([*([n] for n in range(499)), range(500)]))
    assert "long edges show only when selected" in page.text_content("#graph-remark")
    page.press("#table", "End")
    arrowheads = page.get_attribute(".edges.selected", "d").count("m")
    assert arrowheads == 500 + 1


def drawn(page):
    """The nodes' boxes as (left, right, y), and each edge between two rows as (x, y, x, y)."""
    page.press("#drawing", "0")
    nodes = page.evaluate("""() => [...document.querySelectorAll('.node, .end')].map((node) => {
        const {e, f} = node.transform.baseVal[0].matrix, half = node.getBBox().width / 2;
        return [e - half, e + half, f];
    })""")
    curves = re.findall(
        r"M([^C]*)C\S+ \S+ \S+ \S+ ([^v]*)v(\d+)", page.get_attribute(".edges", "d")
    )
    edges = [tuple(map(float, f"{start} {end}".split())) for start, end, _ in curves]
    lanes = [edge[2:] for edge, curve in zip(edges, curves, strict=True) if int(curve[2]) > 20]
    return nodes, edges, lanes


def series_parallel(rng, layers):
    """Blocks in a row, or in two branches that start from a layer of their own."""
    sources = []

    def grow(start, size):
        if size < 4:
            sources.append([start])
        elif rng.random() < 0.5:
            return grow(grow(start, size // 2), size // 2)
        else:
            start = grow(start, 1)
            other = start if rng.random() < 0.4 else grow(start, size // 3)
            ends = [grow(start, size // 2), other]
            sources.append(ends)
        return len(sources)

    grow(0, layers)
    return sources


@pytest.mark.parametrize("seed", range(3))
def test_nested_branches_are_drawn_without_crossings_or_overlaps(inspected, seed):
    sources = series_parallel(np.random.default_rng(seed), 200)
    nodes, edges, lanes = drawn(inspected(graph_model(sources)))
    assert len(nodes) == len(sources) + 2
    assert len(edges) - len(lanes) == sum(map(len, sources)) + 1
    for a, b in itertools.combinations(nodes, 2):
        assert a[2] != b[2] or a[1] < b[0] or b[1] < a[0]
    for (x, y), (left, right, middle) in itertools.product(lanes, nodes):
        assert not (left <= x <= right and y < middle < y + 40)
    pairs = itertools.combinations(edges, 2)
    assert [(a, b) for a, b in pairs if a[1] == b[1] and (a[0] - b[0]) * (a[2] - b[2]) < 0] == []


def test_a_loop_leads_to_its_subgraphs(inspected):
    page = inspected(shared("models/dtln_while_f32.tflite"), "--no-timing")
    page.fill("#filter", "while")
    page.locator(ROWS, has=page.get_by_text("WHILE", exact=True)).first.click()
    page.fill("#filter", "")
    page.locator("#details dd .link").first.click()
    subgraph = selection(page).split(":")[0]
    assert page.text_content("#subgraph option:checked").startswith(f"{subgraph}: ")


def test_the_arena_holds_what_a_chain_of_layers_needs(cli, tmp_path):
    sizes = [16, 256, 64, 512, 16]
    tensors = [Tensor("float32", (1, size)) for size in sizes]
    rng = np.random.default_rng(0)
    operators = [
        Operator(
            "FULLY_CONNECTED",
            [x, const(rng.random((y.shape[1], x.shape[1])), "float32"), None],
            [y],
            "FullyConnected",
        )
        for x, y in itertools.pairwise(tensors)
    ]
    (tmp_path / "chain.tflite").write_bytes(model(operators))
    cli("inspect", "chain.tflite", "--html", "page.html")
    data = data_in(tmp_path / "page.html")
    arena = data["arena"]
    assert [(x["layers"], x["alive"]) for x in arena["kernels"]] == [
        ([0], 4 * 256),
        ([1], 4 * (256 + 64)),
        ([2], 4 * (64 + 512)),
        ([3], 4 * 512),
    ]
    assert arena["peak"] == 2
    assert arena["bytes"] == nnkiln.compile(tmp_path / "chain.tflite", threads=1).arena_bytes
    total = next(value for title, value, _ in data["facts"] if title == "Time")
    assert sum(layer["values"]["seconds"] for layer in data["layers"]) == pytest.approx(total)
    assert "Measured by the native profiler on " in data["measures"][0]["caption"]


def test_open_sizes_leave_the_graph_and_a_notice(inspected, tmp_path):
    nodes = [helper.make_node("Relu", ["x"], ["y"])]
    built = onnx_models.model(nodes, {"x": np.zeros((1, 4), np.float32)}, ["y"])
    built.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    (tmp_path / "open.onnx").write_bytes(built.SerializeToString())
    page = inspected("open.onnx")
    assert "--shape x=1,length" in page.text_content("#notices")
    assert selection(page) == "0 Relu"
    assert len(drawn(page)[1]) == 2  # from the input, and to the output
    assert column(inspected("open.onnx", "--shape", "1,7"), 4) == ["float32[1,7]"]


def test_a_page_that_cannot_be_written_is_refused(cli, tmp_path):
    assert "cannot be written" in cli("inspect", MODEL, "--html", "no/page.html").refusal()
    assert "--html" in cli("inspect", MODEL, "--html", "page.html", "--ir", "core").refusal()
    assert "--html" in cli("inspect", MODEL, "--no-timing").refusal()
    assert list(tmp_path.iterdir()) == []


def test_a_report_alone_gives_the_graph_and_both_errors(opened, tmp_path):
    def apart(error):
        return Difference(error, -20 * np.log10(error), 0.5, 1.0, 0)

    first = Layer(0, "CONV_2D", "lone\ud800", (1, 8), "int8", (), counterpart=HOSTILE[0])
    layers = (
        replace(first, own=apart(0.01), accumulated=apart(0.01)),
        replace(first, index=1, inputs=(0,), own=apart(0.1), accumulated=apart(0.2), remedy="<b>"),
        replace(first, index=2, inputs=(0, 1), own=apart(0.02), accumulated=apart(0.3)),
        Layer(3, "DEQUANTIZE", "out", (1, 8), "float32", (2,)),
    )
    side = Side("<title>\udc80", "tflite", "native", "litert")
    output = Output("out", "y", (1, 8), apart(0.3), None)
    report = Comparison(side, side, 4, False, (output,), layers, 0, (1, 2, 0))
    write_page(tmp_path / "page.html", comparison_page(report.as_dict()))
    page = opened()
    assert (page.title(), column(page, 3)[0]) == ("<title>\\udc80", "lone\\ud800")
    assert selection(page) == "(1) CONV_2D"
    assert re.search(r"Remedy: <b>.*20\.0 dB", page.inner_text("#details"), re.DOTALL)
    assert (column(page, 5), column(page, 6)) == (["1%", "10%", "2%", ""], ["1%", "20%", "30%", ""])

    def colours():
        return [
            page.eval_on_selector(f"[data-position='{n}'] rect", "x => getComputedStyle(x).fill")
            for n in range(4)
        ]

    by_own = colours()
    page.select_option("#measure", "Accumulated")
    assert len(set(by_own)) == 4
    assert colours()[2:] == [by_own[1], by_own[3]]


def test_a_comparison_opens_on_the_spoiled_layer_with_its_scales(cli, opened, tmp_path):
    file = unpack(MODEL.read_bytes())
    graph = file.subgraphs[0]
    result = graph.tensors[graph.operators[0].outputs[0]].quantization
    bias = graph.tensors[graph.operators[1].inputs[2]]
    result.scale = result.scale / 8
    bias.quantization.scale = bias.quantization.scale / 8
    stored = file.buffers[bias.buffer]
    stored.data = (stored.data.view(np.int32) * 8).view(np.uint8)
    (tmp_path / "spoiled.tflite").write_bytes(pack(file))
    report = cli("compare", MODEL, "spoiled.tflite", "--html", "page.html", "--json").json()
    page = opened()
    assert selection(page) == "0 CONV_2D"
    assert f"scale {result.scale[0]:.6g}" in page.text_content("#details")
    assert "at kernel" in page.text_content("#arena-step")
    own = [100 * layer["own"]["error"] for layer in report["layers"]]
    assert [float(x.rstrip("%")) for x in column(page, 5)] == pytest.approx(own, rel=0.01)
