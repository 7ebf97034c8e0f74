// Connects the dashboard to the kernel, through anywidget.
import { Commands } from "./commands.js";
import { connect, renderLive } from "./connection.js";
import { mountDashboard } from "./dashboard.js";
import { Store } from "./store.js";

export default () => {
  const store = new Store();
  let commands, connecting;

  return {
    initialize({ model }) {
      commands = new Commands(model, store);
      store.explanations = model.get("_explanations");
      store.fetchDetail = (steps) => commands.send("detail", { steps });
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
          if (update.rows?.length) commands.lastError = null;
          store.apply(update);
          commands.noteReplays();
        } else if (!isResyncing && update.number > number) resync();
      }

      function onLink(link) {
        store.link = link;
        store.changed();
      }

      model.on("change:_update", onUpdate);
      model.on("msg:custom", (reply, buffers) => commands.onReply(reply, buffers));
      if (model.get("_update")) onUpdate();
      // Not awaited, because anywidget holds messages back until this function has returned.
      connecting = connect(model, resync, onLink);
    },

    render({ model, el }) {
      commands.send("shown");
      return renderLive(model, el, connecting, (Plotly) => mountDashboard(el, store, commands, Plotly));
    },
  };
};
