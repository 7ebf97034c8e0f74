"""Puts a dashboard into a notebook's outputs, and takes it out again."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from rleval_nb.run.journal import Journal
from rleval_nb.study.follower import Follower
from rleval_nb.view import kernel, static_summary, summary
from rleval_nb.view.study import page

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

    from rleval_nb.view.dashboard import Commands, Dashboard
    from rleval_nb.view.study.widget import StudyWidget
    from rleval_nb.view.widgets import LiveWidget

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

# Those with outputs. Running a cell again clears its outputs, and nothing tells the kernel so.
_presenting: set[_Outputs] = set()
_for_runs: weakref.WeakValueDictionary[int, Presenter] = weakref.WeakValueDictionary()


class _Outputs:
    """One widget, and every output that shows it."""

    _live_caption: str
    _closed_caption: str

    def __init__(self) -> None:
        self._outputs: list[tuple[DisplayHandle, tuple[str, str] | None]] = []  # display handle and cell

    def dashboard(self) -> LiveWidget:
        raise NotImplementedError

    def _close_widget(self) -> None:
        raise NotImplementedError

    def _text(self) -> str:
        raise NotImplementedError

    def _static_bundle(self, caption: str) -> dict[str, object]:
        raise NotImplementedError

    def _live_bundle(self) -> dict[str, object]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.dashboard().model_id}
        return {**self._static_bundle(self._live_caption), _WIDGET_VIEW: view}

    def display(self) -> None:
        if kernel.current() is None:
            print(self._text())
            return
        from IPython.display import display

        cell = kernel.cell_identity()
        for presenter in list(_presenting):
            if cell is not None:
                presenter._drop_outputs(cell, keep_widget=presenter is self)
        self._outputs.append((display(self._live_bundle(), raw=True, display_id=True), cell))
        _presenting.add(self)

    def _drop_outputs(self, running: tuple[str, str], keep_widget: bool) -> None:
        remaining = [(h, cell) for h, cell in self._outputs if not cell or cell[0] != running[0] or cell == running]
        if remaining or keep_widget:
            self._outputs = remaining
        else:
            self._replace_outputs()
            self._close_widget()

    def _replace_outputs(self) -> None:
        outputs, self._outputs = self._outputs, []
        _presenting.discard(self)
        for handle, _ in outputs:
            handle.update(self._static_bundle(self._closed_caption), raw=True)


class Presenter(_Outputs):
    """Of a run's dashboard."""

    _live_caption = "A summary from when the live dashboard was last saved."
    _closed_caption = "Display the evaluator again for the live dashboard."

    def __init__(self, journal: Journal, commands: Callable[[], Commands | None]) -> None:
        super().__init__()
        self._journal, self._commands = journal, commands
        self._widget: Dashboard | None = None
        self._fallback_events = 0

    @property
    def is_displayed(self) -> bool:
        """In an output of its own, or inside another widget."""
        return bool(self._outputs) or (self._widget is not None and self._widget.is_shown)

    def dashboard(self) -> Dashboard:
        from rleval_nb.view.dashboard import Dashboard

        if commands := self._commands():
            commands.attach()
        if self._widget is None or self._widget.comm is None:
            self._widget = Dashboard(self._journal, self._commands, self.display)
        return self._widget

    def _text(self) -> str:
        return summary.as_text(self._journal.history)

    def _static_bundle(self, caption: str) -> dict[str, object]:
        self._fallback_events = len(self._journal.history.events)
        return static_summary.bundle(self._journal.history, caption)

    def display_once(self) -> None:
        """In a notebook that does not show it yet."""
        if kernel.current() is not None and not self.is_displayed:
            self.display()

    def refresh_fallback(self) -> None:
        if self._outputs and self._fallback_events != len(self._journal.history.events):
            bundle = self._live_bundle()
            for handle, _ in self._outputs:
                handle.update(bundle, raw=True)

    def _close_widget(self) -> None:
        if self._widget is not None:
            self._widget.close()
            self._widget = None
        if commands := self._commands():
            commands.detach()

    def close(self) -> None:
        """Turns the outputs into static summaries."""
        if self._widget is None:
            return
        # Nothing can replace a view inside another widget, or an output from before a page reload.
        stays_visible = kernel.current() is not None and (not self._outputs or self._widget.pages > 1)
        self._replace_outputs()
        if stays_visible:
            self._widget.settle()
        else:
            self._close_widget()


class StudyPresenter(_Outputs):
    _live_caption = "As it was when its cell was run."
    _closed_caption = "Display the study again for the live view."

    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower
        self._widget: StudyWidget | None = None

    def dashboard(self) -> StudyWidget:
        from rleval_nb.view.study.widget import StudyWidget

        if self._widget is None or self._widget.comm is None:
            self._widget = StudyWidget(self._follower)
        return self._widget

    def _text(self) -> str:
        return "\n".join(page.as_lines(self._follower.now(), self._follower.title))

    def _static_bundle(self, caption: str) -> dict[str, object]:
        return page.static_bundle(self._follower.now(), self._follower.title, caption)

    def _close_widget(self) -> None:
        if self._widget is not None:
            self._widget.close()


def display_run(journal: Journal) -> None:
    """The dashboard without the evaluation buttons."""
    presenter = _for_runs.get(id(journal)) or Presenter(journal, lambda: None)
    _for_runs[id(journal)] = presenter
    presenter.display()
