"""The video file of a replay is one that Safari and VS Code list, whatever the frames."""

import io
import tempfile
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from rleval_nb import EvaluationError, movies
from tests.conftest import need


@pytest.fixture(autouse=True)
def av():
    need("av")
    import av

    return av


def filmed(images, rate=30):
    with ExitStack() as cleanup:
        movie = movies.Movie(*images[0].shape[:2], rate, cleanup)
        for image in images:
            movie.add(image)
        return movie.finish()


def boxes(video):
    while video:
        yield video[4:8].decode()
        video = video[int.from_bytes(video[:4]) :]


def corners(height, width, grey):
    """A light top left quarter on a darker ground."""
    image = np.full((height, width, 3), grey, np.uint8)
    image[: height // 2, : width // 2] = 220
    return image


def test_it_is_baseline_h264_in_mp4_with_the_index_in_front(av):
    video = filmed([np.full((400, 600, 3), [200, 30, 90], np.uint8)] * 45)
    assert [name for name in boxes(video) if name != "free"] == ["ftyp", "moov", "mdat"]
    version, profile, _, level = video[video.index(b"avcC") + 4 :][:4]
    assert (version, profile) == (1, 66) and level <= 30  # Baseline, at level 3.0
    with av.open(io.BytesIO(video)) as container:
        (stream,) = container.streams
        assert (stream.codec_tag, stream.pix_fmt, stream.duration * stream.time_base) == ("avc1", "yuv420p", 1.5)
    assert movies.decode(video)[44, 200, 300] == pytest.approx([200, 30, 90], abs=4)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 7), (1, 600), (33, 47), (639, 17), (640, 640)])
def test_frames_of_any_size_come_back_in_that_size(av, shape):
    images = [corners(*shape, grey) for grey in (20, 100)]
    video = filmed(images)
    with av.open(io.BytesIO(video)) as container:
        stream = container.streams.video[0]
        assert all(side % 2 == 0 and 16 <= side <= 640 for side in (stream.height, stream.width))
    frames = movies.decode(video)
    assert frames.shape == (2, *shape, 3) and np.abs(frames.astype(int) - images).max() < 30


@pytest.mark.parametrize(
    ("shape", "shrunk"), [((1080, 1920), (360, 640)), ((1280, 70), (640, 35)), ((1, 9999), (1, 640))]
)
def test_large_frames_are_shrunk(shape, shrunk):
    frames = movies.decode(filmed([corners(*shape, 60)]))
    assert frames.shape == (1, *shrunk, 3) and frames[0, -1, -1] == pytest.approx([60] * 3, abs=4)


def test_a_frame_of_another_size_is_fitted_to_the_first():
    frames = movies.decode(filmed([corners(32, 48, 20), corners(101, 75, 100)]))
    assert frames[:, [4, 28], [4, 44], 0] == pytest.approx(np.array([[220, 20], [220, 100]]), abs=6)


def test_encoding_starts_no_thread_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = {thread.id for thread in psutil.Process().threads()}
    with pytest.raises(KeyError), ExitStack() as cleanup:
        movie = movies.Movie(720, 1280, 30, cleanup)
        for grey in range(20):
            movie.add(corners(720, 1280, grey))
        during, files = {thread.id for thread in psutil.Process().threads()}, list(tmp_path.iterdir())
        raise KeyError("as from an env, halfway")
    assert during <= before and len(files) == 1 and not any(tmp_path.iterdir())


def test_a_build_of_pyav_without_h264_says_what_to_do(av, monkeypatch):
    monkeypatch.setattr(av, "codecs_available", {"h264", "libvpx-vp9", "h264_nvenc"})
    with pytest.raises(EvaluationError, match="needs an H.264 encoder.*--only-binary av"):
        filmed([corners(16, 16, 0)])
