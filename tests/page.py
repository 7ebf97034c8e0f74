"""The messages between a dashboard and its page, without a browser."""

import json
import threading
import uuid

from tests.helpers import PATIENCE


class Page:
    def __init__(self, evaluator):
        self.widget, self.replies, self._changed = evaluator.dashboard(), {}, threading.Condition()
        with self.widget._lock:  # it sends under this lock, so taking ours first could deadlock
            self.widget.comm.publish_msg = self._on_message
            self._state = json.loads(self.widget.get_state()["_history"])

    def _on_message(self, _kind, data=None, **_):
        with self._changed:
            if "content" in data:
                self.replies[data["content"]["reply"]] = data["content"]
            elif update := data.get("state", {}).get("_update"):
                news = json.loads(update)
                self._state |= {**news, "run": self._state["run"] | news.get("run", {})}
            self._changed.notify_all()

    def send(self, command, **arguments):
        content = {"rleval_command": command, "id": uuid.uuid4().hex, **arguments}
        self.widget.comm.handle_msg({"content": {"data": {"method": "custom", "content": content}}, "buffers": []})
        return content["id"]

    def wait_for(self, read):
        """The first true value that ``read`` finds in the page's state."""
        with self._changed:
            found = self._changed.wait_for(lambda: read(self._state), PATIENCE)
        assert found, self._state["status"]
        return found

    def reply_to(self, command, **arguments):
        sent = self.send(command, **arguments)
        return self.wait_for(lambda _: self.replies.get(sent))

    def wait_for_episodes(self, count):
        """The returns and lengths of the running evaluation, once it has streamed this many."""

        def streamed(state):
            progress = state["status"].get("progress", {})
            return progress.get("done") == count and list(zip(progress["returns"], progress["lengths"], strict=True))

        return self.wait_for(streamed)
