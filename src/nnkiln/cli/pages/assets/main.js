// The heading, the notices and the controls that belong to no one part.

function startHeading() {
  byId("title").textContent = page.title;
  byId("subtitle").textContent = page.subtitle;
  for (const [title, value, unit] of page.facts.filter(([, value]) => value !== null)) {
    const figure = html("dd", { title: value.toLocaleString("en") }, formatted(value, unit));
    byId("facts").append(html("div", {}, html("dt", {}, title), figure));
  }
  for (const [title, lines] of page.notices) {
    const list = html("ul", {}, lines.map((line) => html("li", {}, line)));
    byId("notices").append(html("section", { tabindex: 0 }, html("h2", {}, title), list));
  }
}

function startControls() {
  const chooser = byId("measure");
  chooser.append(...page.measures.map(({ title }) => html("option", {}, title)));
  chooser.addEventListener("change", () =>
    change({ measure: page.measures[chooser.selectedIndex] }),
  );
  observe(["measure"], () => (chooser.selectedIndex = page.measures.indexOf(state.measure)));
  const widen = (isWide) => {
    document.querySelector("main").classList.toggle("wide", isWide);
    byId("widen").ariaPressed = isWide;
  };
  byId("widen").addEventListener("click", () => widen(byId("widen").ariaPressed === "false"));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("filter")) return;
    event.preventDefault();
    widen(false);
    byId("filter").focus();
  });
}

// The page opens on the layer that matters most.
function selectHottest() {
  const warmth = (layer) => heat(layer, state.measure);
  if (page.layers.length) select(page.layers.reduce((a, b) => (warmth(b) > warmth(a) ? b : a)));
}

startHeading();
startControls();
startDetails();
if (page.arena) startArena();
else byId("arena-card").remove();
startBars();
startTable();
startGraph();
selectHottest();
