"""The user's view of a replayed episode."""

import base64
import html
import io
from functools import cached_property

import numpy as np

from rleval_nb.errors import require_extra
from rleval_nb.records import Recording


class ReplayResult:
    """One episode played again. ``warnings`` says so if its return differs from the recorded one."""

    def __init__(self, recording: Recording, mute: frozenset[str]) -> None:
        self._recording = recording
        self.video: bytes = recording.video  # WebM
        self.rewards: np.ndarray = recording.rewards.copy()
        self.warnings: list[str] = [str(found) for found in [recording.mismatch] if found and found.code not in mute]

    @cached_property
    def frames(self) -> np.ndarray:
        """RGB frames, decoded from the video: (frame, height, width, 3). The first shows the reset."""
        require_extra("av", "video", "Decoding a replay")
        import av

        # PyAV's own converter lives on with its threads, and hangs any process that another thread forks.
        convert = av.video.reformatter.VideoReformatter().reformat
        with av.open(io.BytesIO(self.video)) as container:
            container.streams.video[0].thread_count = 1
            return np.stack([convert(frame, format="rgb24").to_ndarray() for frame in container.decode(video=0)])

    def __repr__(self) -> str:
        recording = self._recording
        return (
            f"Replay of episode {recording.episode} of result {recording.result_id}: "
            f"{len(self.rewards):,} steps, return {self.rewards.sum():.6g}"
        )

    def _repr_html_(self) -> str:
        source = f"data:video/webm;base64,{base64.b64encode(self.video).decode()}"
        caption = html.escape(". ".join([repr(self), *self.warnings]))
        return f'<video controls loop muted style="max-width:100%" src="{source}"></video><p>{caption}</p>'
