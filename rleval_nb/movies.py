"""Frames as a video file, and back.

The file is H.264 in its Baseline profile, in MP4. VS Code's webviews list only H.264 and VP8, and Safari's guide
lists that profile. Earlier releases stored VP9 in WebM, which ``decode`` reads too.
"""

import io
import re
import tempfile
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

import numpy as np

from rleval_nb.errors import EvaluationError

MEDIA_TYPE = "video/mp4"
MAX_SIDE = 640
_MIN_SIDE = 16  # one block of H.264

# PyAV's wheels have the first. FFmpeg's builds without GPL code have the second.
# The profile follows from the features that are off, since PyAV 14 rejects its name as an option.
_ENCODERS = {
    "libx264": {"preset": "veryfast", "crf": "20", "x264-params": "cabac=0:bframes=0:8x8dct=0:weightp=0"},
    "libopenh264": {"coder": "cavlc", "b": "2M"},
}
# What FFmpeg's conversion from RGB gives. Players guess otherwise.
_COLOURS = {"colorspace": "smpte170m", "color_range": "tv", "color_primaries": "bt709", "color_trc": "iec61966-2-1"}


def _resampled(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """By the nearest pixel, so that going back down undoes going up."""
    for axis, size in enumerate((height, width)):
        if size != image.shape[axis]:
            image = image.take((2 * np.arange(size) + 1) * image.shape[axis] // (2 * size), axis)
    return image


def _coded_shape(height: int, width: int) -> tuple[int, int]:
    """Even sides of at least a block, in the same proportions where those fit."""
    zoom = min(-(-_MIN_SIDE // min(height, width)), MAX_SIDE // max(height, width))
    height, width = max(_MIN_SIDE, height * zoom), max(_MIN_SIDE, width * zoom)
    return height + height % 2, width + width % 2


class Movie:
    """Takes RGB frames one by one, on the calling thread alone. ``cleanup`` removes its temporary file."""

    def __init__(self, height: int, width: int, rate: float, cleanup: ExitStack) -> None:
        import av

        if (encoder := next((name for name in _ENCODERS if name in av.codecs_available), None)) is None:
            raise EvaluationError(
                "A replay needs an H.264 encoder, and this build of PyAV has neither libx264 nor libopenh264. "
                "Its wheels have one: pip install --force-reinstall --only-binary av av"
            )
        longest = max(height, width, MAX_SIDE)
        self._shape = max(1, height * MAX_SIDE // longest), max(1, width * MAX_SIDE // longest)
        self._is_shrunk = longest > MAX_SIDE
        # To move the index to the front, FFmpeg opens the file a second time, by its name.
        self._path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rleval-"))) / "replay.mp4"
        opened = av.open(str(self._path), "w", format="mp4", container_options={"movflags": "+faststart"})
        self._container = cleanup.enter_context(opened)
        self._container.metadata["comment"] = "frames of {} by {}".format(*self._shape)
        options = {**_ENCODERS[encoder], **_COLOURS, "g": "30"}
        self._stream = self._container.add_stream(encoder, Fraction(rate).limit_denominator(1000), options)
        self._stream.height, self._stream.width = _coded_shape(*self._shape)
        self._stream.pix_fmt, self._stream.thread_count = "yuv420p", 1

    def add(self, image: np.ndarray) -> None:
        import av

        if not self._is_shrunk:  # otherwise the encoder scales it, and more smoothly
            image = _resampled(image, self._stream.height, self._stream.width)
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._path.read_bytes()


def decode(video: bytes) -> np.ndarray:
    """(frame, height, width, 3), in the size from before the sides were made to suit H.264."""
    import av

    # PyAV's own converter lives on with its threads, and hangs any process that another thread forks.
    convert = av.video.reformatter.VideoReformatter().reformat
    with av.open(io.BytesIO(video)) as container:
        container.streams.video[0].thread_count = 1
        shape = re.fullmatch(r"frames of (\d+) by (\d+)", container.metadata.get("comment", ""))
        images = (convert(frame, format="rgb24").to_ndarray() for frame in container.decode(video=0))
        return np.stack([_resampled(each, int(shape[1]), int(shape[2])) if shape else each for each in images])
