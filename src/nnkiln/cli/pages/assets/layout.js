// A layered layout: rows, then an order within each row, then columns.
//
// All the long edges that leave a node share one lane, which has a waypoint in each row that it
// passes. So a residual edge runs straight down beside its block, and never under a node.

const ROW_PITCH = 68;
const NODE_HEIGHT = 40;
const NODE_GAP = 20;
const LANE_GAP = 12;
const MOST_WAYPOINTS = 60000; // their number can grow with the square of the nodes'
const MOST_ITEMS_RETRIED = 20000;
const SWEEPS = 8;
const RELAXATIONS = 24;

// `nodes` are in an order in which they can run. Each has a `width`, `sources` and `targets`, and
// gets `x`, `y` and `lane`. One whose lane was too long to lay out is `unrouted`.
function layOut(nodes) {
  assignRows(nodes);
  const rows = connect(nodes);
  sections(rows).forEach(reduceCrossings);
  placeColumns(rows, alignColumns(rows));
  return rows;
}

// The items that an edge passes through, or null if it has no lane.
function route(source, target) {
  const between = target.row - source.row - 1;
  return between > source.lane.length ? null : [source, ...source.lane.slice(0, between), target];
}

// As early as possible. Then a node sinks to its readers, unless that lengthens more edges.
function assignRows(nodes) {
  for (const node of nodes) node.row = greatest(node.sources.map((x) => x.row + 1));
  for (const node of nodes.toReversed()) {
    if (!node.targets.length || node.sources.length > node.targets.length) continue;
    const latest = node.targets.reduce((row, x) => Math.min(row, x.row - 1), Infinity);
    node.hasSlack = latest > node.row;
    node.row = latest;
  }
}

function connect(nodes) {
  const rows = Array.from({ length: greatest(nodes.map((x) => x.row + 1)) }, () => []);
  const laneLength = (node) => greatest(node.targets.map((x) => x.row - node.row - 1));
  let waypoints = 0;
  for (const [node, length] of nodes.map((x) => [x, laneLength(x)]).sort((a, b) => a[1] - b[1])) {
    node.unrouted = length > 0 && (waypoints += length) > MOST_WAYPOINTS;
    node.lane = Array.from({ length: node.unrouted ? 0 : length }, (_, passed) => ({
      row: node.row + passed + 1,
      width: 0,
    }));
    for (const item of [node, ...node.lane]) Object.assign(item, { above: [], below: [] });
  }
  const join = (upper, lower) => {
    upper.below.push(lower);
    lower.above.push(upper);
  };
  for (const node of nodes) {
    const chain = [node, ...node.lane];
    for (const target of node.targets) {
      const last = chain[target.row - node.row - 1];
      if (last) join(last, target);
    }
    node.lane.forEach((waypoint, passed) => join(chain[passed], waypoint));
  }
  for (const item of nodes.flatMap((node) => [node, ...node.lane])) rows[item.row].push(item);
  return rows;
}

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const renumber = (row) => row.forEach((item, order) => (item.order = order));

// A row of one item cuts the graph in two, and each part can be ordered by itself.
function sections(rows) {
  const found = [[]];
  for (const row of rows) {
    found.at(-1).push(row);
    if (row.length === 1) found.push([row]);
  }
  return found;
}

// Orders the rows as a depth-first walk meets their items, so that a branch is in one piece.
function walkOrder(rows, towards, mirrored) {
  const [items, met] = [rows.flat(), new Map()];
  const inside = new Set(items);
  const pending = towards === "above" ? items : items.reverse();
  while (pending.length) {
    const item = pending.pop();
    if (met.has(item) || !inside.has(item)) continue;
    met.set(item, met.size);
    for (const next of mirrored ? item[towards] : item[towards].toReversed()) pending.push(next);
  }
  for (const row of rows) renumber(row.sort((a, b) => met.get(a) - met.get(b)));
}

// Sorts each row by where its neighbours in the row before lie.
function sweep(rows, side, swapsTies) {
  for (const row of (side === "above" ? rows : rows.toReversed()).slice(1)) {
    const pulled = row.filter((item) => item[side].length);
    const places = pulled.map((item) => item.order);
    for (const item of pulled) item.pull = mean(item[side].map((x) => x.order));
    if (swapsTies) pulled.reverse();
    pulled.sort((a, b) => a.pull - b.pull).forEach((item, n) => (row[places[n]] = item));
    renumber(row);
  }
}

// Sweeps up and down from each of several first orders, and keeps the best order that it meets.
function reduceCrossings(rows) {
  let best = { crossings: Infinity };
  const starts = [["below", false], ["above", false], ["above", true], ["below", true]];
  for (const start of starts.slice(0, rows.flat().length > MOST_ITEMS_RETRIED ? 1 : undefined)) {
    for (let round = 0; round <= SWEEPS && best.crossings; round++) {
      if (round) sweep(rows, round % 2 ? "below" : "above", round % 4 === 3);
      else walkOrder(rows, ...start);
      const crossings = countCrossings(rows);
      if (crossings < best.crossings) best = { crossings, rows: rows.map((row) => [...row]) };
    }
  }
  rows.forEach((row, number) => renumber(Object.assign(row, best.rows[number])));
}

// Two edges cross if their lower ends are out of order. A Fenwick tree counts those pairs.
function countCrossings(rows) {
  let crossings = 0;
  for (let number = 0; number + 1 < rows.length; number++) {
    const size = rows[number + 1].length;
    const tree = new Array(size + 1).fill(0);
    for (const item of rows[number]) {
      const fromRight = item.below.map((lower) => size - lower.order);
      for (const end of fromRight) for (let n = end - 1; n > 0; n -= n & -n) crossings += tree[n];
      for (const end of fromRight) for (let n = end; n <= size; n += n & -n) tree[n]++;
    }
  }
  return crossings;
}

// How much it matters that an edge is vertical: lanes first, then the longest path.
function straightness(upper, lower) {
  if (!upper.width || !lower.width) return upper.width === lower.width ? 4 : 1;
  return upper.hasSlack || lower.hasSlack ? 2 : 3;
}

// Joins items into columns along edges that do not cross, so that columns keep their order.
function alignColumns(rows) {
  const columns = [];
  for (const row of rows) {
    const edges = row.flatMap((lower) => lower.above.map((upper) => [upper, lower]));
    const chosen = [];
    for (const [upper, lower] of edges.sort((a, b) => straightness(...b) - straightness(...a))) {
      if (lower.column || upper.column.items.at(-1) !== upper) continue;
      const before = chosen.findLastIndex(([other]) => other.order < upper.order);
      const [left, right] = [chosen[before]?.[1], chosen[before + 1]?.[1]];
      if (left?.order > lower.order || right?.order < lower.order) continue;
      chosen.splice(before + 1, 0, [upper, lower]);
      lower.column = upper.column;
      lower.column.items.push(lower);
    }
    for (const item of row.filter((item) => !item.column)) {
      item.column = { items: [item], left: new Map(), right: new Map(), x: 0 };
      columns.push(item.column);
    }
  }
  return columns;
}

// Packs the columns to the left, then lets each slide towards those that it is joined to.
function placeColumns(rows, columns) {
  for (const row of rows) {
    row.slice(1).forEach((right, order) => {
      const left = row[order];
      const gap = (left.width + right.width) / 2 + (left.width + right.width ? NODE_GAP : LANE_GAP);
      const widest = Math.max(gap, left.column.right.get(right.column) ?? 0);
      left.column.right.set(right.column, widest);
      right.column.left.set(left.column, widest);
    });
  }
  const sorted = columns.filter((column) => !(column.waiting = column.left.size));
  for (const column of sorted) {
    for (const [right, gap] of column.right) {
      right.x = Math.max(right.x, column.x + gap);
      if (!--right.waiting) sorted.push(right);
    }
    const neighbours = column.items.flatMap((item) => [...item.above, ...item.below]);
    column.joined = neighbours.map((item) => item.column).filter((other) => other !== column);
  }
  for (let round = 0; round < RELAXATIONS; round++) {
    for (const column of sorted.reverse()) {
      if (column.joined.length) column.x = mean(column.joined.map((other) => other.x));
      for (const [left, gap] of column.left) column.x = Math.max(column.x, left.x + gap);
      for (const [right, gap] of column.right) column.x = Math.min(column.x, right.x - gap);
    }
  }
  for (const item of rows.flat()) {
    item.x = Math.round(item.column.x);
    item.y = item.row * ROW_PITCH;
  }
}
