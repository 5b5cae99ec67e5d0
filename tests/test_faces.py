"""The face crop, on NASA's portrait of Eileen Collins that scikit-image bundles."""

import pytest
import torch
from PIL import Image
from skimage.data import astronaut

from sagm_robust.core.spec import Spec
from sagm_robust.data import faces, load_data, own

HEAD = Image.fromarray(astronaut()).crop((125, 15, 325, 215))  # her nose is near the centre


def scene(size, *heads):
    picture = Image.new("RGB", size, "grey")
    for left, top, side in heads:
        picture.paste(HEAD.resize((side, side)), (left, top))
    return picture


@pytest.mark.parametrize(
    ("size", "heads"),
    [
        ((300, 220), [(90, 10, 200)]),
        ((420, 260), [(0, 20, 240), (250, 40, 170)]),
        ((420, 260), [(180, 20, 240), (0, 40, 170)]),
        ((900, 600), [(600, 300, 170)]),
    ],
)
def test_the_crop_is_a_square_round_the_largest_face(size, heads):
    left, top, right, bottom = faces.find_face(scene(size, *heads))
    x, y, side = heads[0]
    assert right - left == bottom - top == pytest.approx(0.7 * side, rel=0.3)
    assert (left + right) / 2 == pytest.approx(x + side / 2, abs=0.1 * side)
    assert (top + bottom) / 2 == pytest.approx(y + side / 2, abs=0.1 * side)


def test_each_face_is_found_once_and_a_picture_without_one_is_named(tmp_path, monkeypatch, caplog):
    for name, picture in ("ann", scene((300, 220), (90, 10, 200))), ("bob", scene((30, 30))):
        (tmp_path / name).mkdir()
        picture.save(tmp_path / name / "1.png")
    searches, search = [], faces.find_face
    monkeypatch.setattr(faces, "find_face", lambda p: searches.append(p) or search(p))
    monkeypatch.setitem(own._CACHE_BYTES, "test", 0)
    images = load_data(tmp_path, "test", Spec(faces=True, trained=True), data_dir=tmp_path)
    pixels = images.images()
    assert torch.equal(images.images(), pixels)
    assert (len(searches), pixels.shape) == (2, (2, 3, 146, 146))
    assert (pixels[0] == 128 / 255).all(0).float().mean() < 0.01  # none of the backdrop is left
    assert (pixels[1] == 128 / 255).all()
    assert caplog.messages == ["No face found in 'bob/1.png': used whole."]
    assert "largest face" in images.notice
