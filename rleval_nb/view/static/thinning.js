// Which of a long run's rows a live page holds on to. The kernel has them all, and sends those that are zoomed in on.

export const MAX_ROWS = 1000;
const STRETCHES = 80;
const RECENT = 60;

const MEASURES = [(row) => row.return[0], (row) => -row.return[0], (row) => Math.max(...row.returns), (row) => -Math.min(...row.returns)];

// The ends, the wanted ones, and of each stretch of ids those with the extreme means and episodes.
export function survivors(rows, wanted) {
  const width = Math.ceil(rows.at(-1).id / STRETCHES);
  const extremes = new Map();
  for (const row of rows) {
    MEASURES.forEach((measure, index) => {
      const key = `${Math.floor(row.id / width)} ${row.place === "curve"} ${index}`;
      if (!extremes.has(key) || measure(row) > measure(extremes.get(key))) extremes.set(key, row);
    });
  }
  const kept = new Set([rows[0], ...rows.slice(-RECENT), rows.findLast((row) => row.place === "curve"), ...extremes.values()]);
  return rows.filter((row) => kept.has(row) || wanted.has(row.id));
}
