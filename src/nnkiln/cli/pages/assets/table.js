// The table of layers. Only the rows in view exist in the document.

const ROW_HEIGHT = 28; // as in the style sheet
const SPARE_ROWS = 6;

const textColumn = (title, width, text, order = text) => ({ title, width, text, order });
const ID_WIDTH = 0.65 * Math.max(3, greatest(page.layers.map((layer) => layer.id.length))) + 1.4;
const COLUMNS = [
  textColumn("#", `${ID_WIDTH}em`, (layer) => layer.id, (layer) => layer.position),
  textColumn("Layer", "minmax(12.5em, 1fr)", (layer) => layer.op),
  textColumn("Name", "minmax(7em, 1.3fr)", (layer) => layer.name),
  textColumn("Result", "minmax(11em, 1fr)", (layer) => layer.result?.type ?? ""),
  ...page.measures.map((measure) => ({
    title: measure.title,
    width: `${Math.max(6.8, 0.55 * measure.title.length + 2.4)}em`,
    text: (layer) => formatted(layer.values[measure.key], measure.unit),
    order: (layer) => valueOf(layer, measure) ?? -1,
    measure,
  })),
];

function cellElement(layer, { text, measure }) {
  const cell = html("div", { role: "gridcell", title: text(layer) }, text(layer));
  if (measure) cell.className = measure === state.measure ? "figure barred" : "figure";
  if (measure) cell.style.setProperty("--heat", heat(layer, measure));
  return cell;
}

// Each word must occur in the layer's number, operator, name, or tensors' names and types.
function matching(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return null;
  const matches = (layer) => {
    const results = layer.outputs.flatMap((id) => [page.tensors[id].name, page.tensors[id].type]);
    const text = [`#${layer.id}`, layer.op, layer.name, ...results].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  return new Set(page.layers.filter(matches));
}

function startTable() {
  const [table, body, filter] = [byId("table"), byId("rows"), byId("filter")];
  const sorting = { column: COLUMNS[0], direction: 1 };
  const headings = COLUMNS.map((column) => {
    const button = html("button", {}, column.title);
    button.addEventListener("click", () => sortBy(column));
    return html("div", { role: "columnheader", class: column.measure ? "figure" : "" }, button);
  });
  const rowsInView = () => Math.floor(table.clientHeight / ROW_HEIGHT) - 1;
  let listed = [];

  function rowElement(layer, index) {
    const row = html(
      "div",
      { role: "row", id: `row-${layer.position}`, "aria-rowindex": index + 2 },
      COLUMNS.map((column) => cellElement(layer, column)),
    );
    row.setAttribute("aria-selected", layer === state.selected);
    row.classList.toggle("constant", layer.constant);
    row.style.top = `${index * ROW_HEIGHT}px`;
    row.addEventListener("click", () => select(layer));
    return row;
  }

  function draw() {
    const first = Math.max(0, Math.floor(table.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const shown = listed.slice(first, first + rowsInView() + 2 * SPARE_ROWS);
    body.replaceChildren(...shown.map((layer, index) => rowElement(layer, first + index)));
    const active = shown.includes(state.selected) ? `row-${state.selected.position}` : "";
    table.setAttribute("aria-activedescendant", active);
  }

  function list() {
    const { column, direction } = sorting;
    const compare = (a, b) => (a > b) - (a < b);
    listed = page.layers.filter((layer) => state.matches?.has(layer) ?? true);
    listed.sort((a, b) => direction * compare(column.order(a), column.order(b)));
    headings.forEach((heading, index) => {
      const order = direction > 0 ? "ascending" : "descending";
      heading.setAttribute("aria-sort", COLUMNS[index] === column ? order : "none");
    });
    const [count, all] = [listed, page.layers].map((x) => x.length.toLocaleString("en"));
    byId("count").textContent = state.matches ? `${count} of ${all}` : all;
    table.setAttribute("aria-rowcount", listed.length + 1);
    body.style.height = `${listed.length * ROW_HEIGHT}px`;
    table.scrollTop = 0;
    draw();
  }

  // Figures start with the greatest, and become the colour of the graph.
  function sortBy(column) {
    const first = column.measure ? -1 : 1;
    sorting.direction = column === sorting.column ? -sorting.direction : first;
    sorting.column = column;
    if (column.measure) change({ measure: column.measure });
    list();
  }

  function reveal() {
    const top = listed.indexOf(state.selected) * ROW_HEIGHT;
    const least = top + 3 * ROW_HEIGHT - table.clientHeight;
    if (top >= 0) table.scrollTop = clamp(table.scrollTop, least, top);
    draw();
  }

  function move(rows) {
    const index = clamp(listed.indexOf(state.selected) + rows, 0, listed.length - 1);
    if (listed.length) select(listed[index]);
  }

  function enter() {
    table.focus();
    move(-Infinity);
  }

  onKeys(table, {
    ArrowDown: () => move(1),
    ArrowUp: () => move(-1),
    PageDown: () => move(rowsInView()),
    PageUp: () => move(-rowsInView()),
    Home: () => move(-Infinity),
    End: () => move(Infinity),
  });
  onKeys(filter, { Enter: enter, ArrowDown: enter });
  filter.addEventListener("input", () => change({ matches: matching(filter.value) }));
  const widths = COLUMNS.map((column) => column.width);
  table.style.setProperty("--columns", widths.join(" "));
  // A narrow window has no room for names and results.
  table.style.setProperty("--few-columns", widths.toSpliced(2, 2).join(" "));
  table.addEventListener("scroll", draw);
  byId("headings").append(...headings);
  observe(["matches"], list);
  observe(["selected"], reveal);
  observe(["measure"], draw);
  list();
  new ResizeObserver(draw).observe(table);
}
