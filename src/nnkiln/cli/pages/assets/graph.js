// The graph. Only what is in view is drawn, so its size does not slow panning down.

const NODE_WIDTH = 192;
const END_WIDTH = 150;
const MARGIN = 36;
const LEAST_ZOOM = 0.02;
const MOST_ZOOM = 2.5;
const LEAST_ZOOM_WITH_TEXT = 0.4;
const LEAST_READABLE_ZOOM = 0.75;

function shortened(text, most) {
  const characters = [...text];
  return characters.length > most ? `${characters.slice(0, most - 1).join("")}\u2026` : text;
}

// The nodes of one subgraph, laid out.
function diagramOf(number) {
  const graph = page.graphs[number];
  const [nodes, producers, ofLayer] = [[], new Map(), new Map()];
  const add = (fields, inputs, outputs) => {
    const sources = [...new Set(inputs.map((id) => producers.get(id)))].filter(Boolean);
    const node = { ...fields, sources, targets: [] };
    for (const source of sources) source.targets.push(node);
    for (const id of outputs) producers.set(id, node);
    nodes.push(node);
    return node;
  };
  const layers = page.layers.filter((layer) => layer.graph === number);
  for (const id of graph.inputs) add({ tensor: page.tensors[id], width: END_WIDTH }, [], [id]);
  for (const layer of layers.filter((layer) => !layer.constant)) {
    ofLayer.set(layer, add({ layer, width: NODE_WIDTH }, layer.inputs, layer.outputs));
  }
  for (const id of graph.outputs) add({ tensor: page.tensors[id], width: END_WIDTH }, [id], []);
  const rows = layOut(nodes);
  const remarks = [
    [layers.length - ofLayer.size, "Layers that only prepare constants, and are not drawn"],
    [nodes.filter((x) => x.unrouted).length, "Layers whose long edges show only when selected"],
  ];
  const remark = remarks.filter(([count]) => count).map(([count, what]) => `${what}: ${count}.`);
  // A layer that is not drawn is found at its first reader.
  for (const layer of layers.filter((layer) => layer.constant).reverse()) {
    ofLayer.set(layer, ofLayer.get(layer.result?.readers?.[0]));
  }
  return { number, nodes, rows, ofLayer, remark: remark.join(" ") };
}

// From the bottom of an item to the next row. An edge meets a node on the side that it comes from.
function segment(upper, lower) {
  const port = (item, other) => {
    const reach = 0.36 * item.width;
    return item.x + clamp((other.x - item.x) / 2, -reach, reach);
  };
  const [from, to] = [port(upper, lower), port(lower, upper)];
  const [top, bottom] = [upper.y + NODE_HEIGHT / 2, lower.y - NODE_HEIGHT / 2];
  const middle = (top + bottom) / 2;
  const curve = `M${from} ${top}C${from} ${middle} ${to} ${middle} ${to} ${bottom - 4}`;
  return curve + (lower.width ? "v3m-3.5-4l3.5 4 3.5-4" : `v${NODE_HEIGHT + 4}`);
}

function wholeEdge(source, target) {
  const items = route(source, target) ?? [source, target];
  return items.slice(1).map((lower, passed) => segment(items[passed], lower)).join("");
}

function nodeTexts({ layer, tensor, width }) {
  if (tensor) {
    return [
      svg("text", { class: "title", y: -3 }, shortened(tensor.name || "(no name)", 18)),
      svg("text", { class: "minor", y: 12 }, shortened(tensor.type, 24)),
    ];
  }
  const [left, right] = [10 - width / 2, width / 2 - 10];
  const value = formatted(layer.values[state.measure.key] || null, state.measure.unit);
  const shape = layer.result?.type.replace(/^\w+\[(.*)\]$/, "$1").replaceAll(",", "\u00d7") ?? "";
  return [
    svg("text", { class: "title", x: left, y: -3 }, shortened(layer.op, 21 - layer.id.length)),
    svg("text", { class: "minor figure", x: right, y: -3 }, layer.id),
    svg("text", { class: "minor", x: left, y: 12 }, shortened(shape, 26 - value.length)),
    svg("text", { class: "figure", x: right, y: 12 }, value),
  ];
}

function nodeElement(node, isSelected, withText) {
  const { layer, width } = node;
  const box = { x: -width / 2, y: -NODE_HEIGHT / 2, width, height: NODE_HEIGHT };
  const element = svg(
    "g",
    { class: layer ? "node" : "end", transform: `translate(${node.x} ${node.y})` },
    layer?.calls.length && svg("rect", { ...box, rx: 7, transform: "translate(4 4)" }),
    svg("rect", { ...box, rx: layer ? 7 : NODE_HEIGHT / 2 }),
    svg("title", {}, layer ? `${layer.id} ${layer.op} ${layer.name}` : node.tensor.name),
    withText && nodeTexts(node),
  );
  if (layer) {
    element.dataset.position = layer.position;
    element.style.setProperty("--heat", heat(layer, state.measure));
    element.classList.toggle("selected", isSelected);
    element.classList.toggle("dimmed", state.matches?.has(layer) === false);
  }
  return element;
}

function startGraph() {
  const [frame, scene, chooser] = [byId("drawing"), byId("scene"), byId("subgraph")];
  const diagrams = [];
  const view = { x: 0, y: 0, zoom: 1 }; // the point of the diagram that is in the middle
  let diagram;

  function inView() {
    const [halfWidth, halfHeight] = [frame.clientWidth, frame.clientHeight].map(
      (size) => size / 2 / view.zoom,
    );
    const [top, bottom] = [view.y - halfHeight, view.y + halfHeight];
    return { left: view.x - halfWidth, right: view.x + halfWidth, top, bottom };
  }

  function draw() {
    const { left, right, top, bottom } = inView();
    const rowAt = (y) => Math.max(0, Math.floor(y / ROW_PITCH));
    const items = diagram.rows.slice(rowAt(top), rowAt(bottom) + 2).flat();
    const shows = (a, b) =>
      Math.max(a.x, b.x) + NODE_WIDTH > left && Math.min(a.x, b.x) - NODE_WIDTH < right;
    const edges = items.flatMap((upper) =>
      upper.below.filter((lower) => shows(upper, lower)).map((lower) => segment(upper, lower)),
    );
    const chosen = diagram.ofLayer.get(state.selected);
    const incoming = chosen?.sources.map((source) => wholeEdge(source, chosen)) ?? [];
    const outgoing = chosen?.targets.map((target) => wholeEdge(chosen, target)) ?? [];
    const nodes = items
      .filter((item) => item.width && shows(item, item))
      .map((node) => nodeElement(node, node === chosen, view.zoom >= LEAST_ZOOM_WITH_TEXT));
    scene.setAttribute("transform", `scale(${view.zoom}) translate(${-left} ${-top})`);
    scene.replaceChildren(
      svg("path", { class: "edges", d: edges.join("") }),
      svg("path", { class: "edges selected", d: [...incoming, ...outgoing].join("") }),
      svg("g", {}, nodes),
    );
  }

  function pan(right, down) {
    view.x += right / view.zoom;
    view.y += down / view.zoom;
    draw();
  }

  // The point at this distance from the middle stays where it is.
  function zoom(factor, right = 0, down = 0) {
    view.x += right / view.zoom;
    view.y += down / view.zoom;
    view.zoom = clamp(view.zoom * factor, LEAST_ZOOM, MOST_ZOOM);
    view.x -= right / view.zoom;
    view.y -= down / view.zoom;
    settle();
  }

  // Leaves no empty space above the first row, nor below the last if the rows fill the frame.
  function settle() {
    const reach = frame.clientHeight / 2 / view.zoom - (ROW_PITCH + MARGIN) / 2;
    view.y = clamp(view.y, reach, (diagram.rows.length - 1) * ROW_PITCH - reach);
    draw();
  }

  // Shows it all, or else its beginning at the `least` zoom.
  function fit(least) {
    const height = diagram.rows.length * ROW_PITCH + MARGIN;
    const items = diagram.rows.slice(0, frame.clientHeight / least / ROW_PITCH + 1).flat();
    const xs = items.map((item) => item.x);
    const left = xs.reduce((x, other) => Math.min(x, other), xs[0] ?? 0);
    const span = greatest(xs.map((x) => x - left));
    const width = span + NODE_WIDTH + MARGIN;
    view.zoom = clamp(Math.min(frame.clientWidth / width, frame.clientHeight / height), least, 1);
    const room = Math.max(0, frame.clientWidth / view.zoom - NODE_WIDTH - MARGIN) / 2;
    const first = diagram.rows[0]?.[0].x ?? 0;
    view.x = clamp(left + span / 2, first - room, first + room);
    view.y = -Infinity;
    settle();
  }

  function show(number) {
    diagram = diagrams[number] ??= diagramOf(number);
    chooser.value = number;
    byId("graph-remark").textContent = diagram.remark;
    fit(LEAST_READABLE_ZOOM);
  }

  function reveal() {
    if (state.selected && state.selected.graph !== diagram.number) show(state.selected.graph);
    const node = diagram.ofLayer.get(state.selected);
    const { left, right, top, bottom } = inView();
    const shows =
      !node ||
      (Math.abs(node.x - view.x) <= (right - left - node.width) / 2 &&
        Math.abs(node.y - view.y) <= (bottom - top - NODE_HEIGHT) / 2);
    if (shows) return draw();
    Object.assign(view, { x: node.x, y: node.y });
    settle();
  }

  function walk(candidates) {
    const node = diagram.ofLayer.get(state.selected);
    const next = (node ? candidates(node) : diagram.nodes).find((other) => other.layer);
    if (next) select(next.layer);
  }

  const nearest = (node, others) => {
    const distance = (other) => Math.hypot(other.x - node.x, other.y - node.y);
    return others.toSorted((a, b) => distance(a) - distance(b));
  };
  const arrow = (right, down, candidates) => (event) =>
    event.shiftKey ? pan(right * ROW_PITCH, down * ROW_PITCH) : walk(candidates);
  const commands = { "+": () => zoom(1.3), "-": () => zoom(1 / 1.3), 0: () => fit(LEAST_ZOOM) };
  onKeys(frame, {
    ...commands,
    "=": commands["+"],
    ArrowUp: arrow(0, -1, (node) => nearest(node, node.sources)),
    ArrowDown: arrow(0, 1, (node) => nearest(node, node.targets)),
    ArrowLeft: arrow(-1, 0, (node) => diagram.rows[node.row].slice(0, node.order).reverse()),
    ArrowRight: arrow(1, 0, (node) => diagram.rows[node.row].slice(node.order + 1)),
  });
  for (const button of document.querySelectorAll("[data-key]")) {
    button.addEventListener("click", commands[button.dataset.key]);
  }

  let drag = null;
  frame.addEventListener("pointerdown", (event) => {
    const position = event.target.closest(".node")?.dataset.position;
    drag = { x: event.clientX, y: event.clientY, travel: 0, layer: page.layers[position] };
    frame.setPointerCapture(event.pointerId);
  });
  frame.addEventListener("pointermove", ({ clientX: x, clientY: y }) => {
    if (!drag) return;
    pan(drag.x - x, drag.y - y);
    Object.assign(drag, { x, y, travel: drag.travel + Math.hypot(drag.x - x, drag.y - y) });
  });
  frame.addEventListener("pointerup", () => drag?.layer && drag.travel < 5 && select(drag.layer));
  frame.addEventListener("lostpointercapture", () => (drag = null));
  frame.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return pan(event.deltaX, event.deltaY);
    const { x, y, width, height } = frame.getBoundingClientRect();
    const factor = Math.exp(-clamp(event.deltaY, -30, 30) / 120);
    zoom(factor, event.clientX - x - width / 2, event.clientY - y - height / 2);
  });

  const options = page.graphs.map((graph, value) => html("option", { value }, graph.name));
  filled(chooser, {}, options).hidden = options.length < 2;
  chooser.addEventListener("change", () => show(Number(chooser.value)));
  observe(["selected"], reveal);
  observe(["measure", "matches"], draw);
  show(0);
  new ResizeObserver(draw).observe(frame);
}
