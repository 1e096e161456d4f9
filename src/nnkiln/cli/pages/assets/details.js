// All that is known of the selected layer, and the buffers that are alive at the selected kernel.

const MOST_LISTED = 60;

function listOf(items, element) {
  const more = items.length - MOST_LISTED;
  return [...items.slice(0, MOST_LISTED).map(element), more > 0 && html("p", {}, `${more} more`)];
}

function layerLink(layer) {
  const button = html("button", { class: "link" }, `${layer.id} ${layer.op}`);
  button.addEventListener("click", () => {
    select(layer);
    byId("details").focus();
  });
  return button;
}

function pairs(entries) {
  const rows = entries.map(([name, x]) => html("div", {}, html("dt", {}, name), html("dd", {}, x)));
  return entries.length ? [html("dl", {}, rows)] : [];
}

function section(title, children) {
  return children.some(Boolean) && html("section", {}, html("h3", {}, title), children);
}

function tensorElement(tensor, word, layers) {
  return html(
    "div",
    { class: "tensor" },
    html("p", {}, html("code", {}, tensor.type), tensor.constant && html("small", {}, "constant")),
    tensor.name && html("p", { class: "name", title: tensor.name }, tensor.name),
    tensor.about.map((line) => html("p", {}, line)),
    layers.length && html("p", { class: "links" }, word, listOf(layers, layerLink)),
  );
}

function layerDetails(layer) {
  const tensors = (ids) => ids.map((id) => page.tensors[id]);
  const input = (x) => tensorElement(x, "from", x.producer ? [x.producer] : []);
  const output = (y) => tensorElement(y, "to", y.readers ?? []);
  const figures = page.measures
    .filter(({ key }) => key in layer.values)
    .map(({ key, title, unit }) => [title, formatted(layer.values[key], unit)]);
  const called = layer.calls.map(([role, graph]) => {
    const first = page.layers.find((other) => other.graph === graph && !other.constant);
    return [role, first ? layerLink(first) : page.graphs[graph].name];
  });
  const options = [...called, ...layer.options].map(([name, x]) => [name.replaceAll("_", " "), x]);
  return [
    layer.remedy && html("p", { class: "remedy" }, html("b", {}, "Remedy: "), layer.remedy),
    section("Figures", pairs([...figures, ...layer.notes])),
    section("Inputs", listOf(tensors(layer.inputs), input)),
    section("Outputs", listOf(tensors(layer.outputs), output)),
    section("Options", pairs(options)),
  ];
}

function kernelDetails(step) {
  const { kernels } = page.arena;
  const span = (first, last) => (first < last ? `kernels ${first} to ${last}` : `kernel ${first}`);
  const buffer = ({ type, bytes, offset, first, last }) =>
    html(
      "div",
      { class: "tensor" },
      html("p", {}, html("code", {}, type), html("small", {}, FORMATS.bytes(bytes))),
      html("p", {}, `at ${offset.toLocaleString("en")}, ${span(first + 1, last + 1)}`),
    );
  const alive = aliveAt(step).sort((a, b) => b.bytes - a.bytes);
  const title = `Alive at kernel ${step + 1}`;
  const kind = pairs([["Kind", kernels[step].kind]]);
  return section(title, [...kind, ...listOf(alive, buffer)]);
}

function startDetails() {
  observe(["selected", "step"], () => {
    const { selected: layer, step } = state;
    const sections = [...(layer ? layerDetails(layer) : []), step !== null && kernelDetails(step)];
    byId("details-title").textContent = layer ? `${layer.id} ${layer.op}` : "No layer";
    byId("details-name").textContent = layer?.name ?? "";
    byId("details").replaceChildren(...sections.filter(Boolean));
    byId("details").scrollTop = 0;
  });
}
