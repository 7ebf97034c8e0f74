// What a dashboard asks of the kernel, and what has become of it.
import { reportOf, sendCommand } from "./connection.js";
import { download } from "./dom.js";
import { addressOf } from "./store.js";

const ANSWER_MILLISECONDS = 600;
const MAX_REMEMBERED = 50;
const UNASKED = ["shown", "resync", "detail"]; // by the page itself, so nobody waits for them

export class Commands {
  constructor(model, store) {
    Object.assign(this, { model, store, sent: new Map(), lastError: null });
  }

  send(command, parameters = {}, address = null) {
    if (!this.store.isLive) return;
    this.sent.set(sendCommand(this.model, command, parameters), { command, address, time: performance.now(), isReceived: UNASKED.includes(command) });
    if (this.sent.size > MAX_REMEMBERED) this.sent.delete(this.sent.keys().next().value);
    if (UNASKED.includes(command)) return;
    this.lastError = null;
    this.store.changed({ isChoice: true });
    setTimeout(() => this.store.changed(), ANSWER_MILLISECONDS + 20);
  }

  noteReceived(ids) {
    // Commands arrive in order, so the ones before a received one have arrived too.
    const order = [...this.sent.keys()];
    const last = order.findLastIndex((id) => ids.includes(id));
    for (const id of order.slice(0, last + 1)) this.sent.get(id).isReceived = true;
  }

  isOnItsWay(command) {
    return [...this.sent.values()].some((each) => each.command === command && !each.isReceived);
  }

  // Without a command, whether any is.
  isUnanswered(command) {
    const isLate = (each) => !each.isReceived && performance.now() - each.time > ANSWER_MILLISECONDS;
    return [...this.sent.values()].some((each) => each.command === (command ?? each.command) && isLate(each));
  }

  requestFor(row, episode) {
    return [...this.sent.values()].findLast(({ address }) => address === addressOf(row.id, episode, row.laterTask));
  }

  askForReplay(row, episode) {
    const request = this.requestFor(row, episode);
    if (this.store.replayOf(row, episode) || (request && !request.error)) return;
    this.send("replay", { result: row.id, episode, task: row.laterTask }, addressOf(row.id, episode, row.laterTask));
  }

  // Why a replay that was asked for is not here.
  replayExcuse(row, episode) {
    const request = this.store.isLive ? this.requestFor(row, episode) : null;
    return request && (request.error ? `No replay. ${request.error}` : "Playing it again from its snapshot and seed…");
  }

  noteReplays() {
    for (const each of this.sent.values()) if (this.store.replays.has(each.address)) each.address = null;
  }

  async onReply(reply, buffers) {
    const sent = this.sent.get(reply.reply);
    if (!sent) return; // another page asked
    if (reply.kind === "report") download(this.store.run.name, "-report.html", await reportOf(buffers));
    else if (reply.kind === "replay") this.store.addReplay(reply.replay);
    else if (reply.kind === "detail") this.store.addDetail(reply.rows);
    else if (sent.command === "replay") sent.error = reply.message;
    else this.lastError = reply;
    this.noteReplays();
    this.store.changed();
  }
}
