// What every part of the page shares. Text enters the document only as text nodes.

const page = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const greatest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS(byId("drawing").namespaceURI, tag);
  return filled(element, attributes, children);
}

function inUnits(value, units) {
  const [size, unit] = units.find(([size]) => value >= size) ?? units.at(-1);
  const amount = value / size;
  const decimals = size === 1 && Number.isInteger(amount) ? 0 : (amount < 10) + (amount < 100);
  return `${amount.toFixed(decimals)} ${unit}`.trim();
}

const FORMATS = {
  text: (value) => value,
  count: (value) => inUnits(value, [[1e9, "G"], [1e6, "M"], [1e3, "k"], [1, ""]]),
  bytes: (value) => inUnits(value, [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [1024, "KiB"], [1, "B"]]),
  seconds: (value) => inUnits(value, [[1, "s"], [1e-3, "ms"], [1e-6, "\u00b5s"]]),
  share: (value) =>
    value && value < 1e-4 ? value.toExponential(1) : `${Number((100 * value).toPrecision(3))}%`,
};

function formatted(value, unit) {
  return value === null || value === undefined ? "" : FORMATS[unit](value);
}

const valueOf = (layer, measure) => layer.values[measure.key];

// From 0 to 1, in proportion to the greatest value of any layer.
function heat(layer, measure) {
  measure.most ??= greatest(page.layers.map((x) => valueOf(x, measure)));
  const value = valueOf(layer, measure);
  return value ? value / measure.most : 0;
}

// The parts never call each other. Each changes this state, and redraws when it has changed.
const state = { selected: null, step: null, measure: page.measures[0], matches: null };
const observers = [];

function change(fields) {
  Object.assign(state, fields);
  for (const [keys, redraw] of observers) if (keys.some((key) => key in fields)) redraw();
}

function observe(keys, redraw) {
  observers.push([keys, redraw]);
}

function select(layer) {
  const step = page.arena?.kernels.findLastIndex((x) => x.layers.includes(layer.position)) ?? -1;
  change({ selected: layer, step: step < 0 ? null : step });
}

function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target !== element) return;
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

page.layers.forEach((layer, position) => {
  layer.position = position;
  for (const id of layer.outputs) page.tensors[id].producer = layer;
  for (const id of new Set(layer.inputs)) (page.tensors[id].readers ??= []).push(layer);
  layer.result = page.tensors[layer.outputs[0]];
});
