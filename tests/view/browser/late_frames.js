// Gives our own scripts their animation frames late, as a loaded machine now and then does.
(delay) => {
  const [request, cancel] = [requestAnimationFrame.bind(window), cancelAnimationFrame.bind(window)];
  window.requestAnimationFrame = (draw) => {
    const isOurs = /blob:|file:/.test(new Error().stack);
    return isOurs ? -setTimeout(() => request(draw), delay) : request(draw);
  };
  window.cancelAnimationFrame = (frame) => (frame < 0 ? clearTimeout(-frame) : cancel(frame));
}
