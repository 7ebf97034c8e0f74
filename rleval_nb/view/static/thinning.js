// Which of a long run's rows a live page holds on to. The kernel has them all, and sends those that are zoomed in on.

export const MAX_ROWS = 1000;
const EXTREMES = 320;
const RECENT = 60;

// Of each task the highest and the lowest mean, and of the headline also the highest and the lowest episode.
function measuresOf(row) {
  const means = [row, ...(row.others ?? [])].flatMap(({ task, return: [mean] }) => [[`high ${task}`, mean], [`low ${task}`, -mean]]);
  return [...means, ["highest", Math.max(...row.returns)], ["lowest", -Math.min(...row.returns)]];
}

// The ends, the wanted ones, and the extremes of each stretch of ids.
export function survivors(rows, wanted) {
  const width = Math.ceil((rows.at(-1).id * measuresOf(rows.at(-1)).length) / EXTREMES);
  const extremes = new Map();
  for (const row of rows) {
    for (const [name, value] of measuresOf(row)) {
      const key = `${Math.floor(row.id / width)} ${row.place === "curve"} ${name}`;
      if (!(extremes.get(key)?.value >= value)) extremes.set(key, { row, value });
    }
  }
  const kept = new Set([rows[0], ...rows.slice(-RECENT), rows.findLast((row) => row.place === "curve"), ...[...extremes.values()].map(({ row }) => row)]);
  return rows.filter((row) => kept.has(row) || wanted.has(row.id));
}
