// Fills a figure's traces with rows, thinned for the screen. figures.py explains the kinds of bind.

const MAX_POINTS = 400;
// Each dot and each marker is a node of the page.
const MAX_DOTS = 400;
const MAX_MARKERS = 24;
const MAX_COLUMNS = 200;
export const MAX_LINES = 8;

export function valueAt(value, path) {
  for (const part of path) value = value?.[part];
  return value;
}

// Keeps the ends, and the lowest and the highest point of each stretch.
function thin(points, limit, low = (point) => point.y, high = low) {
  if (points.length <= limit) return points;
  const size = Math.ceil((2 * points.length) / limit);
  const kept = new Set([0, points.length - 1]);
  for (let start = 0; start < points.length; start += size) {
    let [lowest, highest] = [start, start];
    for (let index = start; index < Math.min(start + size, points.length); index++) {
      if (low(points[index]) < low(points[lowest])) lowest = index;
      if (high(points[index]) > high(points[highest])) highest = index;
    }
    kept.add(lowest).add(highest);
  }
  return [...kept].sort((a, b) => a - b).map((index) => points[index]);
}

function pointsOf(rows, path) {
  return rows
    .map((row) => ({ x: row.step, y: valueAt(row, path), id: row.id, segment: row.segment }))
    .filter((point) => point.y != null);
}

function segmentsOf(points) {
  const segments = [];
  points.forEach((point, index) => {
    if (point.segment !== points[index - 1]?.segment) segments.push([]);
    segments.at(-1).push(point);
  });
  return segments;
}

function joined(segments) {
  const points = segments.flatMap((segment) => [...segment, { x: null, y: null }]).slice(0, -1);
  return { x: points.map((p) => p.x), y: points.map((p) => p.y), customdata: points.map((p) => [p.id]) };
}

function lineData(rows, path, style) {
  const data = joined(segmentsOf(thin(pointsOf(rows, path), MAX_POINTS)));
  return data.x.length > MAX_MARKERS && style.mode === "lines+markers" ? { ...data, mode: "lines" } : data;
}

// Of so many groups of neighbours, or of each stretch. A step is never parted.
function means(stretches, points) {
  if (points == null) return stretches.map(([x, y]) => ({ x, y }));
  const groups = [];
  for (const each of stretches.filter(([, y]) => y != null)) {
    const last = groups.at(-1);
    if (!last || (last.length >= stretches.length / points && last.at(-1)[0] !== each[0])) groups.push([]);
    groups.at(-1).push(each);
  }
  const sum = (group, value) => group.reduce((total, each) => total + value(each) * (each[2] ?? 1), 0);
  const mean = (group, item) => sum(group, (each) => each[item]) / sum(group, () => 1);
  return groups.map((group) => ({ x: Math.round(mean(group, 0)), y: mean(group, 1) }));
}

function trainingData(bind, lines) {
  const stretches = lines.at(-1);
  if (bind.part === "earlier") return joined(lines.slice(0, -1).map((line) => means(line, bind.points)));
  if (bind.part === "mean") {
    const points = means(stretches, bind.points);
    return { ...joined([points]), ...(points.length === 1 && { mode: "markers" }) };
  }
  const ends = (each) => (each.length > 2 ? [each.slice(3, 5), each.slice(5, 7)].sort((a, b) => a[0] - b[0]) : [each]);
  const extremes = stretches.filter(([, y]) => y != null).flatMap(ends).map(([x, y]) => ({ x, y }));
  const top = extremes.length ? Math.max(...extremes.map((point) => point.y)) : 0;
  return joined([bind.part === "extremes" ? extremes : stretches.filter((each) => each.length > 7).map((each) => ({ x: each[7], y: top }))]);
}

const FILLERS = {
  training: (bind, _, { training }) => (training?.has(bind.name) ? [trainingData(bind, training.get(bind.name).lines)] : []),
  line: (bind, rows, _, style) => [lineData(rows, bind.path, style)],
  band(bind, rows) {
    const points = thin(pointsOf(rows, bind.path), MAX_POINTS, (p) => p.y[1], (p) => p.y[2]);
    const edge = (segment, item) => segment.map((point) => ({ x: point.x, y: point.y[item] }));
    return [joined(segmentsOf(points).map((segment) => [...edge(segment, 2), ...edge(segment, 1).reverse()]))];
  },
  dots(bind, rows) {
    const points = [];
    for (const row of rows) {
      const values = valueAt(row, bind.path);
      // With more rows than dots, only a row's extremes can survive the thinning.
      const shown = rows.length > MAX_DOTS ? new Set([Math.min(...values), Math.max(...values)]) : values;
      for (const y of shown) points.push({ x: row.step, y, id: row.id });
    }
    return [joined([thin(points, MAX_DOTS)])];
  },
  features(bind, rows, { feature }, style) {
    const shown = feature == null ? [...bind.names.keys()].slice(0, MAX_LINES) : [feature];
    return shown.map((index) => ({
      ...lineData(rows, [...bind.path, index], style),
      name: bind.names[index],
      line: { color: bind.colours[index % bind.colours.length], width: 1.5 },
    }));
  },
  matrix(bind, rows) {
    const byStep = new Map(pointsOf(rows, bind.path).map((point) => [point.x, point]));
    const largest = (point) => (point.largest ??= Math.max(...point.y.map(Math.abs)));
    const points = thin([...byStep.values()], MAX_COLUMNS, largest);
    // At least one scale either way, so that a tiny drift looks tiny.
    const limit = Math.max(1, ...points.map(largest));
    return [{ x: points.map((p) => p.x), z: points.map((p) => p.y), zmin: -limit, zmax: limit }];
  },
  fields(bind, _, { row }, style) {
    const data = {};
    for (const [attribute, path] of Object.entries(bind.fields)) {
      const [outer, inner] = attribute.split(".");
      data[outer] = inner ? { ...style[outer], [inner]: valueAt(row, path) } : valueAt(row, path);
    }
    return [data];
  },
  live(bind, _, { progress }) {
    const values = progress?.[bind.path[0]] ?? [];
    return [{ x: values.map(() => progress.step), y: values }];
  },
};

// Zooming in brings back the detail, because only the rows in view, and their neighbours, are thinned.
function inView(rows, range) {
  if (!range || rows.length <= MAX_DOTS / 20) return rows;
  const inside = (row) => row && row.step >= range[0] && row.step <= range[1];
  const spans = (a, b) => a && b && a.step <= range[0] && b.step >= range[1];
  return rows.filter((row, i) => inside(row) || inside(rows[i - 1]) || inside(rows[i + 1]) || spans(row, rows[i + 1]) || spans(rows[i - 1], row));
}

export function bindTraces(figure, store, context) {
  function chosen({ rows = "curve", task = store.task }) {
    const { byId, places } = store.rowsOf(task);
    return rows === "best" ? [byId.get(store.run.best)].filter(Boolean) : inView(places[rows], context.range);
  }
  const training = figure.section !== "main" || store.task == null ? store?.training : null;
  return figure.traces.flatMap(({ bind, ...style }, place) => {
    if (!bind) return [style];
    const filled = FILLERS[bind.kind](bind, chosen(bind), { ...context, training }, style);
    // By its uid, a trace that was hidden in the legend stays so while others come and go.
    const traces = filled.map((data, index) => ({ ...structuredClone(style), uid: `${place}-${index}`, ...data }));
    return traces.filter((_, index) => filled[index].x?.length || filled[index].y?.length);
  });
}
