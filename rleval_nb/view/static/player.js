// One or two replays on one time line, with their rewards.
import { arrange, formatNumber, fromBase64, h, setText } from "./dom.js";
import { messageList } from "./findings.js";

const DRIFT_SECONDS = 0.12;

function screenView() {
  const video = h("video", { playsinline: true, preload: "auto" });
  video.muted = true;
  const [swatch, label, score] = [h("i"), h("b"), h("span", { class: "rl-muted" })];
  const waiting = h("p", { class: "rl-muted" });
  const picture = h("div");
  const element = h("figure", { class: "rl-screen" }, h("figcaption", {}, swatch, label, score), picture);
  const screen = { element, video, replay: null, update, showStep };
  video.onerror = () => screen.replay && say(`This browser cannot play the replay, which is ${screen.replay.type}.`);

  function say(text) {
    setText(waiting, text);
    arrange(picture, [text ? waiting : video]);
  }

  // Returns whether it is another replay.
  function update({ replay, name, colour, excuse }) {
    setText(label, (video.ariaLabel = name));
    swatch.style.background = colour;
    if (!replay) say(excuse);
    if (replay === screen.replay) return false;
    screen.replay = replay;
    URL.revokeObjectURL(video.src);
    if (replay) video.src = URL.createObjectURL(new Blob([fromBase64(replay.video)], { type: replay.type }));
    else video.pause();
    if (replay) say("");
    return true;
  }

  function showStep(step) {
    const totals = screen.replay?.totals ?? [];
    const total = `return ${formatNumber(totals[Math.min(step, totals.length) - 1] ?? 0)}`;
    setText(score, totals.length ? (step < totals.length ? `${total} so far` : `${total}, ended at step ${formatNumber(totals.length)}`) : "");
  }

  return screen;
}

// `figures` names the plots, which get the replays as their row.
export function playerView(store, plots, figures, count) {
  const screens = Array.from({ length: count }, screenView);
  const toggle = h("button", { onclick: () => (clock().paused ? play() : pause()) });
  const slider = h("input", { type: "range", min: 0, value: 0, "aria-label": "Step of the episode", oninput: () => (pause(), seek(slider.valueAsNumber)) });
  const position = h("span", { class: "rl-muted" });
  const timeLine = h("div", { class: "rl-time-line" }, toggle, slider, position);
  const [stage, charts, warnings] = [h("div", { class: "rl-screens" }, screens.map((screen) => screen.element)), h("div", { class: "rl-grid" }), messageList(store)];
  const element = h("div", { class: "rl-player", "data-count": count }, h("div", {}, stage, timeLine), charts, warnings.element);
  let longest = null; // the screen whose video keeps the time, once all have a replay

  const clock = () => longest.video;
  const steps = () => longest.replay.rewards.length;
  const now = () => (clock().ended ? steps() : Math.min(steps(), Math.floor(clock().currentTime * longest.replay.stepsPerSecond)));

  // A shorter episode waits on its last frame.
  function align(tolerance) {
    for (const { video, replay } of screens.filter((screen) => screen !== longest && screen.video.duration)) {
      const time = Math.min((clock().currentTime * longest.replay.stepsPerSecond) / replay.stepsPerSecond, video.duration);
      if (Math.abs(video.currentTime - time) > tolerance) video.currentTime = time;
      if (clock().paused) video.pause();
      else if (video.paused && time < video.duration - DRIFT_SECONDS) video.play().catch(() => {});
    }
  }

  function draw() {
    const step = now();
    setText(toggle, clock().paused ? "Play" : "Pause");
    [slider.max, slider.value] = [steps(), step];
    setText(position, `step ${formatNumber(step)} of ${formatNumber(steps())}`);
    for (const screen of screens) screen.showStep(step);
    const row = screens.map((screen) => screen.replay);
    const shapes = [{ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: store.palette[6], width: 1.5 } }];
    const version = [row.map((replay) => replay.address), step];
    arrange(charts, figures.map((name) => plots.element(name, { context: { row, shapes }, version, onClick: (point) => (pause(), seek(point.x)) })));
  }

  function seek(step) {
    clock().currentTime = (step + 0.5) / longest.replay.stepsPerSecond;
    align(0);
    draw();
  }

  function play() {
    if (clock().ended) seek(0);
    clock().play().catch(() => {});
  }

  const pause = () => screens.forEach((screen) => screen.video.pause());

  function onTime({ target, type }) {
    if (!longest || (target !== clock() && type !== "loadedmetadata")) return;
    if (!element.offsetParent) return pause(); // another tab is shown
    align(clock().paused ? 0 : DRIFT_SECONDS);
    draw();
  }

  for (const type of ["loadedmetadata", "timeupdate", "play", "pause"]) element.addEventListener(type, onTime, true);

  // Each clip has a `replay`, or an `excuse` for lacking one, and a `name` and a `colour`.
  function update(clips) {
    const isNew = screens.map((screen, index) => screen.update(clips[index])).some(Boolean);
    const isReady = clips.every((clip) => clip.replay);
    longest = isReady ? screens.reduce((a, b) => (b.replay.rewards.length > a.replay.rewards.length ? b : a)) : null;
    timeLine.hidden = charts.hidden = !isReady;
    warnings.update(clips.filter((clip) => clip.replay?.mismatch).map((clip) => ({ kind: "warning", label: clip.name, text: clip.replay.mismatch })));
    if (!isReady) return pause(), screens.forEach((screen) => screen.showStep(0));
    if (isNew) for (const { video } of screens) video.currentTime = 0;
    if (isNew && !matchMedia("(prefers-reduced-motion)").matches) play();
    if (clock().paused) align(DRIFT_SECONDS);
    draw();
  }

  return { element, update };
}
