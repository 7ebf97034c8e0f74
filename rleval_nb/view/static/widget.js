// Connects the dashboard to the kernel, through anywidget.
import { reconnect, reportOf, sendCommand, sharedPlotly } from "./connection.js";
import { mountDashboard } from "./dashboard.js";
import { download } from "./dom.js";
import { Store } from "./store.js";

const ANSWER_MILLISECONDS = 600;

class Commands {
  constructor(model, store) {
    Object.assign(this, { model, store, sent: new Map(), errors: new Map(), lastError: null });
  }

  send(command, parameters = {}) {
    const id = sendCommand(this.model, command, parameters);
    this.sent.set(id, { command, time: performance.now(), isReceived: false });
    this.lastError = null;
    setTimeout(() => this.store.changed(), ANSWER_MILLISECONDS + 20);
    return id;
  }

  noteReceived(ids) {
    // Commands arrive in order, so the ones before a received one have arrived too.
    const order = [...this.sent.keys()];
    const last = order.findLastIndex((id) => ids.includes(id));
    for (const id of order.slice(0, last + 1)) this.sent.get(id).isReceived = true;
  }

  isUnanswered(command) {
    const isLate = (each) => !each.isReceived && performance.now() - each.time > ANSWER_MILLISECONDS;
    return [...this.sent.values()].some((each) => each.command === command && isLate(each));
  }

  errorOf(id) {
    return this.errors.get(id);
  }

  async onReply(reply, buffers) {
    const sent = this.sent.get(reply.reply);
    if (!sent) return; // another page asked
    if (reply.kind === "report") {
      download(this.store.run.name, "-report.html", await reportOf(buffers));
    } else if (reply.kind === "replay") this.store.addReplay(reply.replay);
    else if (sent.command === "replay") this.errors.set(reply.reply, reply.message);
    else this.lastError = reply;
    this.store.changed();
  }
}

export default () => {
  const store = new Store();
  let commands;

  return {
    initialize({ model }) {
      commands = new Commands(model, store);
      const history = JSON.parse(model.get("_history"));
      store.apply(history);
      let { number } = history;
      let isResyncing = false;

      function resync() {
        isResyncing = true;
        commands.send("resync");
      }

      function onUpdate() {
        const update = JSON.parse(model.get("_update"));
        commands.noteReceived(update.status.received);
        if (update.number === number + 1 || (update.reset && update.number > number)) {
          [number, isResyncing] = [update.number, false];
          store.apply(update);
        } else if (!isResyncing && update.number > number) resync();
      }

      model.on("change:_update", onUpdate);
      model.on("msg:custom", (reply, buffers) => commands.onReply(reply, buffers));
      if (model.get("_update")) onUpdate();
      // Not awaited, because anywidget holds messages back until this function has returned.
      reconnect(model).then((hadTo) => hadTo && resync()).catch(console.warn);
    },

    async render({ model, el }) {
      commands.send("shown");
      return mountDashboard(el, store, commands, await sharedPlotly(model));
    },
  };
};
