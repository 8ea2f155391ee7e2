import json
import shutil

import keras
import numpy as np
import pytest
import support

from keras_fc.vision import DataError

pytest.importorskip("cv2")
import moving_discs
import train as two_stream
import video_frames
import video_sources


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    moving_discs.write(folder, train=2, test=1)
    return folder


@pytest.fixture
def root(written, tmp_path):
    return shutil.copytree(written, tmp_path / "videos")


def load(root, **options):
    return video_sources.from_lists(root, root / "trainlist.txt", root / "testlist.txt", **options)


def list_for_testing(root, name, source):
    (root / name).parent.mkdir(exist_ok=True)
    shutil.copy(root / source, root / name)
    with open(root / "testlist.txt", "a") as lines:
        lines.write(f"{name}\n")


@pytest.mark.parametrize("direction", moving_discs.DIRECTIONS)
def test_flow_points_the_way_that_the_disc_moves(written, direction):
    flow = video_frames.flow(written / f"red_{direction}/v_00.avi", start=3, size=64)
    rightwards, downwards = flow.reshape(-1, 2).mean(axis=0)
    found = np.array([downwards, rightwards]) / np.hypot(downwards, rightwards)
    assert flow.shape == (64, 64, 20)
    assert found @ moving_discs.DIRECTIONS[direction] > 0.9


def test_frames_are_rgb(written):
    colours = ("red", "green", "blue")
    frames = [video_frames.frame(written / f"{name}_left/v_00.avi", 0, 32) for name in colours]
    assert [frame.mean(axis=(0, 1)).argmax() for frame in frames] == [0, 1, 2]


@pytest.mark.parametrize("frames", [11, 12, 24, 1000])
def test_snippets_lie_inside_the_video(frames):
    starts = video_frames.starts(frames, 25)
    assert 0 <= starts.min() <= starts.max() < frames - video_frames.FLOW_FIELDS
    assert np.ptp(starts) >= 0.9 * (frames - video_frames.FLOW_FIELDS - 1)


def test_a_list_reads_the_same_as_windows_saves_it(tmp_path):
    text = "\ufeffHigh Jump\\clip 2.avi\t7\r\n\r\n Cafe\u0301/a.avi \r\nCaf\u00e9/a.avi 1\r\n"
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert video_sources.read_list(tmp_path / "list.txt") == ["Café/a.avi", "High Jump/clip 2.avi"]


def test_a_test_video_can_have_several_classes_or_none(root):
    list_for_testing(root, "red_left/also.avi", "blue_down/v_02.avi")
    (root / "other").mkdir()
    (root / "other/a.avi").write_bytes((root / "red_left/v_00.avi").read_bytes() + bytes(8))
    list_for_testing(root, "other/b.avi", "other/a.avi")
    with pytest.raises(DataError, match=r"lacks: \['other'\]"):
        load(root)
    data = load(root, background="other")
    classes = {
        sample.path.parent.name: [data.class_names[index] for index in np.flatnonzero(row)]
        for sample, row in zip(data.splits["test"], data.test_labels, strict=True)
    }
    assert len(data.test_labels) == 10
    assert (classes["blue_down"], classes["other"]) == (["blue_down", "red_left"], [])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "red_left/v_00.avi").unlink(), "lacks 1 .* red_left/v_00.avi"),
        (lambda root: (root / "red_left/v_00.avi").write_text("?"), "v_00.avi must be a video"),
        (lambda root: list_for_testing(root, "red_left/x.avi", "red_left/v_00.avi"), "training"),
        (lambda root: (root / "testlist.txt").write_text("1 Archery"), "Line 1 .* CLASS/FILE"),
        (lambda root: (root / "testlist.txt").write_text(""), "must name a video"),
        (lambda root: (root / "trainlist.txt").unlink(), "can't be read"),
    ],
    ids=["missing", "no video", "leak", "class index", "empty", "no list"],
)
def test_bad_data_is_refused(root, damage, message):
    damage(root)
    with pytest.raises(DataError, match=message):
        load(root)


def test_the_clips_of_one_group_stay_together(tmp_path):
    video = moving_discs.write(tmp_path, train=0, test=1)[0].parent / "red_left/v_00.avi"
    names = [
        f"{c}/v_g{g:02}_c{n:02}.avi"
        for c in ("red_left", "red_down")
        for g in range(7)
        for n in range(3)
    ]
    for number, name in enumerate(names, start=1):
        (tmp_path / name).write_bytes(video.read_bytes() + bytes(8 * number))
    (tmp_path / "trainlist.txt").write_text("\n".join(names))
    (tmp_path / "testlist.txt").write_text("red_left/v_00.avi")
    splits = load(tmp_path).splits
    train, validation = (
        {(s.label, s.path.name[:5]) for s in splits[n]} for n in ("train", "validation")
    )
    assert (len(train), len(validation), len(splits["validation"])) == (12, 2, 6)
    assert not train & validation


def test_measures_by_hand():
    scores = np.array([[0.9, 0.1, 0], [0.8, 0.2, 0], [0.7, 0.3, 0], [0.4, 0.6, 0]])
    labels = np.array([[1, 0, 0], [0, 0, 0], [0, 1, 0], [1, 1, 0]], bool)
    # The first class's videos rank 1 and 4, the second's 1 and 2, and the third has none.
    expected = {"accuracy": 2 / 3, "mean_average_precision": ((1 + 2 / 4) / 2 + 1) / 2}
    assert two_stream.measures(scores, labels) == pytest.approx(expected)


@pytest.mark.slow
@support.only_on("jax")  # Once is enough, and it takes a minute.
def test_fusion_beats_either_stream(tmp_path):
    lists = moving_discs.write(tmp_path / "videos", train=30, test=6)
    options = ["--snippets", "2", "--output", tmp_path]
    result = two_stream.main([*map(str, (tmp_path / "videos", *lists, *options))])
    accuracy = {name: found["accuracy"] for name, found in result.items()}
    assert accuracy["fused"] > max(accuracy["spatial"], accuracy["temporal"]) + 0.15
    for stream in two_stream.STREAMS:
        *_, last_epoch = json.loads((tmp_path / stream / "log.json").read_text())
        assert last_epoch["consistency_loss"] > 0
        saved = keras.models.load_model(tmp_path / f"{stream}.keras")
        assert "keras_fc" not in saved.to_json()
        x = np.random.default_rng(0).uniform(0, 255, (4, *saved.input_shape[1:])).astype("float32")
        np.testing.assert_allclose(support.numpy(saved(x)), saved.predict_on_batch(x), atol=1e-4)
