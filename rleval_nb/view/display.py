"""Puts a dashboard into a notebook's outputs, and takes it out again."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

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


class _Output(NamedTuple):
    handle: DisplayHandle
    remove_summary: Callable[[], None]
    cell: tuple[str, str] | None


class _Outputs:
    """One widget, and every output that shows it."""

    _closed_caption: str

    def __init__(self) -> None:
        self._outputs: list[_Output] = []

    def dashboard(self) -> LiveWidget:
        raise NotImplementedError

    def _close_widget(self) -> None:
        raise NotImplementedError

    def _text(self) -> str:
        raise NotImplementedError

    def _static_bundle(self, caption: str) -> dict[str, object]:
        raise NotImplementedError

    def display(self) -> None:
        if kernel.current() is None:
            print(self._text())
            return
        from IPython.display import display

        from rleval_nb.view.saved import NOTHING

        cell = kernel.cell_identity()
        for presenter in list(_presenting):
            if cell is not None:
                presenter._drop_outputs(cell, keep_widget=presenter is self)
        widget = self.dashboard()
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        handle = display({**NOTHING, _WIDGET_VIEW: view}, raw=True, display_id=True)
        summary_id = widget.saved.display(cell and cell[1])
        self._outputs.append(_Output(handle, partial(widget.saved.remove, summary_id), cell))
        _presenting.add(self)

    def _drop_outputs(self, running: tuple[str, str], keep_widget: bool) -> None:
        cleared = [each for each in self._outputs if each.cell and each.cell[0] == running[0] and each.cell != running]
        if len(cleared) < len(self._outputs) or keep_widget:
            for each in cleared:
                self._outputs.remove(each)
                each.remove_summary()
        else:
            self._replace_outputs()
            self._close_widget()

    def _replace_outputs(self) -> None:
        outputs, self._outputs = self._outputs, []
        _presenting.discard(self)
        for each in outputs:
            each.handle.update(self._static_bundle(self._closed_caption), raw=True)
            each.remove_summary()


class Presenter(_Outputs):
    """Of a run's dashboard."""

    _closed_caption = "Display the evaluator again for the live dashboard."

    def __init__(self, journal: Journal, commands: Callable[[], Commands | None]) -> None:
        super().__init__()
        self._journal, self._commands = journal, commands
        self._widget: Dashboard | None = None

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
        return static_summary.bundle(self._journal.history, caption)

    def display_once(self) -> None:
        """In a notebook that does not show it yet."""
        if kernel.current() is not None and not self.is_displayed:
            self.display()

    def refresh_summary(self) -> None:
        """At once, since a notebook that is being executed may end with this cell."""
        if self._widget is not None:
            self._widget.saved.refresh(at_once=True)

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
