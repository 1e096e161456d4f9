// The chosen measure for each layer, and the arena at each kernel. Both are drawn in a unit square.

const MOST_BARS = 200;

function box(left, right, low, high) {
  return `M${left} ${1 - low}H${right}V${1 - high}H${left}Z`;
}

function onPick(chart, count, pick) {
  const picked = (event) => {
    const { x, width } = chart.getBoundingClientRect();
    if (event.buttons) pick(clamp(Math.floor(((event.clientX - x) / width) * count), 0, count - 1));
  };
  chart.addEventListener("pointerdown", picked);
  chart.addEventListener("pointermove", picked);
}

function startBars() {
  const chart = byId("bars");
  const layers = page.layers.filter((layer) => !layer.constant);
  const size = Math.ceil(layers.length / MOST_BARS);
  const count = size && Math.ceil(layers.length / size);
  const group = (bar) => layers.slice(bar * size, (bar + 1) * size);
  const height = (layer) => heat(layer, state.measure);
  const hottest = (bar) => group(bar).reduce((a, b) => (height(b) > height(a) ? b : a));

  function draw() {
    const { measure } = state;
    const outline = (bar) => box((bar + 0.1) / count, (bar + 0.9) / count, 0, height(hottest(bar)));
    const bars = Array.from({ length: count }, (_, bar) => outline(bar));
    const chosen = Math.floor(layers.indexOf(state.selected) / size);
    const band = chosen >= 0 ? box(chosen / count, (chosen + 1) / count, 0, 1) : "";
    chart.replaceChildren(
      svg("path", { class: "band", d: band }),
      svg("path", { class: "bar", d: bars.join("") }),
      svg("path", { class: "bar selected", d: bars[chosen] ?? "" }),
    );
    const most = formatted(measure.most || null, measure.unit);
    const grouping = size > 1 ? ` A bar is the greatest of ${size} layers.` : "";
    byId("bars-title").textContent = `${measure.title} by layer`;
    byId("bars-top").textContent = byId("legend-most").textContent = most;
    byId("bars-caption").textContent = measure.most
      ? measure.caption + grouping
      : "It is zero or unknown for every layer.";
  }

  if (count) onPick(chart, count, (bar) => select(hottest(bar)));
  observe(["selected", "measure"], draw);
  draw();
}

function aliveAt(step) {
  return page.arena.buffers.filter(({ first, last }) => first <= step && step <= last);
}

function startArena() {
  const chart = byId("arena");
  const { kernels, buffers, bytes, peak } = page.arena;
  const count = kernels.length;
  const outline = ({ first, last, offset, bytes: size }) =>
    box(first / count, (last + 1) / count, offset / bytes, (offset + size) / bytes);
  // Where kernels are too many to tell apart, the line follows the greatest of each few.
  const size = count > MOST_BARS ? Math.ceil((3 * count) / MOST_BARS) : 1;
  const steps = Array.from({ length: Math.ceil(count / size) }, (_, n) => {
    const most = greatest(kernels.slice(n * size, (n + 1) * size).map((kernel) => kernel.alive));
    return `V${1 - most / bytes}H${Math.min(1, ((n + 1) * size) / count)}`;
  });
  chart.classList.toggle("dense", size > 1);
  const [band, alive] = [svg("path", { class: "band" }), svg("path", { class: "buffer selected" })];
  chart.append(
    band,
    svg("path", { class: "buffer", d: buffers.map(outline).join("") }),
    alive,
    svg("path", { class: "total", d: `M0 1${steps.join("")}` }),
  );
  const marker = byId("peak");
  marker.textContent = `peak ${FORMATS.bytes(kernels[peak].alive)}`;
  marker.style.setProperty("--at", (peak + 0.5) / count);
  byId("arena-top").textContent = FORMATS.bytes(bytes);
  chart.setAttribute("aria-valuemax", count);

  function draw() {
    const { step } = state;
    const kernel = kernels[step];
    band.setAttribute("d", kernel ? box(step / count, (step + 1) / count, 0, 1) : "");
    alive.setAttribute("d", kernel ? aliveAt(step).map(outline).join("") : "");
    chart.setAttribute("aria-valuenow", (step ?? 0) + 1);
    byId("arena-step").textContent = kernel
      ? `${FORMATS.bytes(kernel.alive)} at kernel ${step + 1} of ${count}`
      : `${count.toLocaleString("en")} kernels`;
  }

  function pick(wanted) {
    const step = clamp(wanted, 0, count - 1);
    change({ step, selected: page.layers[kernels[step].layers[0]] ?? null });
  }

  onPick(chart, count, pick);
  onKeys(chart, {
    ArrowLeft: () => pick((state.step ?? 1) - 1),
    ArrowRight: () => pick((state.step ?? -1) + 1),
    Home: () => pick(0),
    End: () => pick(count),
  });
  marker.addEventListener("click", () => pick(peak));
  observe(["step"], draw);
  draw();
}
