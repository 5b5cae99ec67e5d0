"""Factories, their weight files, callables and hub models."""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from sagm_robust import SAGM, InputError, Threat, load_model
from sagm_robust.core.scorer import Scorer
from sagm_robust.data.pictures import fit
from sagm_robust.models.source import ModelSource

IMAGES = torch.rand(4, 3, 4, 4, generator=torch.Generator().manual_seed(0))
CODE = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))

def named():
    model = build()
    model.classes, model.input_shape = ["b", "a", "c"], (3, 4, 4)
    return model

def score(images):
    return images.numpy().mean((2, 3))

def broken():
    raise KeyError("oops")

def nothing():
    pass
"""


class Touches:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def factory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("own_net.py").write_text(CODE)
    yield "own_net.py"
    sys.modules.pop("own_net", None)


def test_a_file_and_a_module_give_the_same_model_in_eval_mode(factory):
    first, second = load_model(f"{factory}:build"), load_model("own_net:build")
    assert torch.equal(first(IMAGES), second(IMAGES))
    assert not any(part.training for part in first.modules())
    assert (first.spec.channels, first.spec.outputs, first.spec.classes) == (3, 3, None)


def test_a_model_may_name_its_classes_and_shape(factory):
    spec = load_model(f"{factory}:named").spec
    assert (spec.classes, spec.shape) == (("b", "a", "c"), (3, 4, 4))


def test_a_numpy_function_can_be_attacked(factory):
    model, images = load_model(f"{factory}:score"), IMAGES / 50 + 0.5
    result = SAGM()(model, images, images.mean((2, 3)).argmax(1), Threat("linf", 0.1))
    assert result.success.all()


def test_normalisation_happens_inside_the_model():
    model = load_model(lambda images: images, mean=[0.1, 0.2, 0.3], std=0.5)
    torch.testing.assert_close(model(IMAGES)[:, 2], (IMAGES[:, 2] - 0.3) / 0.5)


@pytest.mark.parametrize("kind", ["plain.pt", "flat.safetensors", "lightning.ckpt", "ddp.pth"])
def test_weights_come_from_every_usual_file(factory, kind):
    trained = load_model(f"{factory}:build").network.train()
    trained(IMAGES)
    state = trained.eval().state_dict()
    if kind == "flat.safetensors":
        save_file(state, kind)
    elif kind == "lightning.ckpt":
        state = {f"net.{k}": v for k, v in state.items()} | {"loss.weight": torch.ones(3)}
        settings = argparse.Namespace(root=Path("data"))
        torch.save({"state_dict": state, "hyper_parameters": settings, "epoch": 3}, kind)
    else:
        torch.save({("module." if "ddp" in kind else "") + k: v for k, v in state.items()}, kind)
    assert not torch.equal(load_model(f"{factory}:build")(IMAGES), trained(IMAGES))
    assert torch.equal(load_model(f"{factory}:build", weights=kind)(IMAGES), trained(IMAGES))


def test_weights_that_are_partial_doubled_or_cut_off_are_refused(factory):
    state = load_model(f"{factory}:build").network.state_dict()
    torch.save(dict(list(state.items())[1:]), "partial.pt")
    torch.save({f"{p}.{k}": v + len(p) for p in ("a", "bb") for k, v in state.items()}, "two.pt")
    Path("cut.pt").write_bytes(Path("two.pt").read_bytes()[:-50])
    for name, cause in ("partial", "not fit"), ("two", "several"), ("cut", "not a whole"):
        with pytest.raises(InputError, match=f"{name}.pt .*{cause}"):
            load_model(f"{factory}:build", weights=f"{name}.pt")


def test_no_code_in_a_pickle_runs(factory, tmp_path):
    torch.save({"state_dict": Touches(tmp_path / "ran")}, "code.pt")
    for source, weights in ("code.pt", None), (f"{factory}:build", "code.pt"):
        with pytest.raises(InputError, match=r"code\.pt .* code"):
            load_model(source, weights=weights)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("own_net.py:broken", {}, "KeyError"),
        ("own_net.py:nothing", {}, "return the model"),
        ("own_net.py:absent", {}, "absent"),
        ("own_net.py", {}, "Name the function"),
        ("absent.py:build", {}, "No file absent.py"),
        ("runs/absent.onnx", {}, "No model"),
        ("timm/not-in-any-cache", {}, "--download"),
        ("own_net.py:build", {"mean": [0, 0]}, "3 channels"),
        ("own_net.py:build", {"std": [0]}, "above 0"),
        ("own_net.py:build", {"rate": 1}, "server"),
    ],
)
def test_mistakes_get_one_line(factory, source, options, message):
    with pytest.raises(InputError, match=message) as error:
        load_model(source, **options)
    assert "\n" not in str(error.value)


def photographs():
    random = np.random.default_rng(0)
    sizes = [(50, 77), (91, 64), (45, 45), (32, 32), *random.integers(20, 200, (10, 2)).tolist()]
    return [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_a_timm_model_matches_timms_own_pipeline(tmp_path, mode):
    import timm

    network = timm.create_model("test_resnet").eval()
    settings = network.pretrained_cfg | {"input_size": (3, 32, 32), "crop_mode": mode}
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    model = load_model(tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(settings))
    ours = torch.stack([fit(picture, model.spec) for picture in photographs()]) / 255
    theirs = torch.stack([transform(picture) for picture in photographs()])
    torch.testing.assert_close((ours - model.mean) / model.std, theirs)
    torch.testing.assert_close(model(ours), network(theirs))
    assert (model.spec.aliases[1], model.spec.classes[1][:8]) == ("n01443537", "goldfish")


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
        ("BitImageProcessor", {"size": {"shortest_edge": 40}, "crop_size": 32}),
        ("LevitImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("EfficientNetImageProcessor", {"size": {"height": 32, "width": 32}, "resample": 3}),
        ("EfficientNetImageProcessor", {"size": 32, "resample": 0, "rescale_offset": True}),
        ("MobileViTImageProcessor", {"size": {"shortest_edge": 36}, "crop_size": 32}),
        ("PoolFormerImageProcessor", {"size": {"shortest_edge": 32}, "crop_size": 32}),
        ("ViTImageProcessor", {"size": 32, "image_mean": 0.4, "image_std": 0.2}),
    ],
)
def test_a_transformers_model_matches_its_own_processor(tmp_path, processor, settings):
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "dog", 1: "cat"}
    )
    network = transformers.ResNetForImageClassification(config).eval()
    processor = getattr(transformers, processor)(**settings)
    for part in network, processor:
        part.save_pretrained(tmp_path)
    model = load_model(tmp_path)
    ours = torch.stack([fit(picture, model.spec) for picture in photographs()]) / 255
    theirs = processor(photographs(), return_tensors="pt").pixel_values
    # Pillow and torch round a resized pixel differently now and then.
    pixels = theirs * model.std + model.mean
    levels = 255 * (ours - (pixels.flip(1) if model.bgr else pixels)).abs()
    # Where a cubic filter enlarges noise, it overshoots, and the two clip that differently.
    enlarged = torch.tensor([min(picture.size) < 32 for picture in photographs()])
    assert levels[~enlarged].max() < 2.5
    assert levels[enlarged].mean() < 0.5
    torch.testing.assert_close(model(ours).logits, network(theirs).logits, atol=1e-2, rtol=1e-2)
    assert model.spec.classes == ("dog", "cat")


def test_a_source_applies_its_size_and_repeats_itself_as_flags(factory):
    source = ModelSource(f"{factory}:build", mean=(0.5, 0.25, 0), size=4, faces=True)
    spec = source.load().spec
    assert (spec.shape, spec.faces) == ((3, 4, 4), True)
    assert " ".join(source.flags()) == f"--model {factory}:build --mean 0.5,0.25,0 --size 4 --faces"
    served = ModelSource("https://me:pass@localhost/v2/models/m?key=1", rate=2)
    assert " ".join(served.flags("prior")) == "--prior https://localhost/v2/models/m --prior-rate 2"
    assert "secret" not in " ".join(ModelSource("https://localhost/m?key=a@secret").flags())


class Heads(NamedTuple):
    embedding: torch.Tensor
    head: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (lambda *z: z, 1),
        (lambda *z: list(z), "-1"),
        (Heads, "head"),
        (lambda a, b: {"a": a, "b": b}, "b"),
    ],
)
def test_an_output_is_selected_by_key_or_position(pack, output):
    model = load_model(lambda x: pack(x.flatten(1), x.mean((2, 3))), output=output)
    assert torch.equal(model(IMAGES), IMAGES.mean((2, 3)))
    with pytest.raises(InputError, match="no output 'absent'"):
        load_model(model, output="absent")(IMAGES)
    assert model.output == output


def test_a_second_input_is_named_as_the_cause():
    class Two(torch.nn.Module):
        def forward(self, images, age):
            return images + age

    with pytest.raises(InputError, match=r"takes \(images, age\).*images alone"):
        load_model(Two())


def test_a_timm_wrapper_loads_from_its_folder_and_from_python(tmp_path):
    import transformers

    normalisation = {"mean": [0.5] * 3, "std": [0.2] * 3}
    config = transformers.TimmWrapperConfig(
        architecture="test_resnet", num_labels=2, label_names=["dog", "cat"],
        pretrained_cfg={"input_size": [3, 32, 32], "crop_pct": 0.9, **normalisation},
    )  # fmt: skip
    network = transformers.TimmWrapperForImageClassification(config).eval()
    network.save_pretrained(tmp_path)
    model, expected = load_model(tmp_path), network((IMAGES - 0.5) / 0.2).logits
    torch.testing.assert_close(Scorer(model)(IMAGES), expected)
    torch.testing.assert_close(Scorer(load_model(network, mean=[0.5], std=[0.2]))(IMAGES), expected)
    assert (model.spec.shape, model.spec.classes) == ((3, 32, 32), ("dog", "cat"))
