"""ONNX and torch.export files."""

import io
import zipfile
from pathlib import Path

import pytest
import torch
from onnxruntime import quantization
from torch import nn

from benchmarks.serving import export_onnx
from sagm_robust import PGD, InputError, Threat, load_model
from sagm_robust.core.errors import NoGradientsError

IMAGES = torch.randint(256, (7, 3, 6, 8), generator=torch.Generator().manual_seed(0)) / 255


class Network(nn.Module):
    """Enough kinds of step to exercise an exported graph."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.head, self.scale = nn.Linear(24, 5), torch.tensor(2.0)
        self.register_buffer("shift", torch.rand(1), persistent=False)

    def forward(self, images):
        left, right = self.stem(images * self.scale - self.shift).chunk(2, 1)
        mixed = torch.cat([left.max(2).values, right.clamp(max=torch.inf).mean(2)], 1)
        flat = mixed.reshape(images.shape[0] * 2, -1).reshape(-1, 24).to(torch.float32)
        return self.head(flat + torch.ones(24, device=images.device))


class Prepared(nn.Module):
    def __init__(self, prepare, network):
        super().__init__()
        self.prepare, self.network = prepare, network

    def forward(self, images):
        return self.network(self.prepare(images))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Network().eval()


def exported(network, **options):
    torch.export.save(torch.export.export(network, (IMAGES[:2],), **options), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def archive(network):
    return exported(network, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def rewritten(archive, path, ending, change):
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(path, "w") as new:
        assert any(name.endswith(ending) for name in old.namelist())
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return path


@pytest.mark.parametrize("form", ["plain", "fixed batch", "channels-last", "uint8"])
def test_onnx_files_give_the_networks_logits(network, tmp_path, form):
    wrapped, example = network, IMAGES[:3]
    if form == "channels-last":
        wrapped = Prepared(lambda x: x.permute(0, 3, 1, 2), network).eval()
        example = example.permute(0, 2, 3, 1)
    elif form == "uint8":
        wrapped, example = Prepared(lambda x: x.float() / 255, network).eval(), example.byte()
    path = export_onnx(wrapped, example, tmp_path / "m.onnx", fixed=form == "fixed batch")
    model = load_model(path)
    assert (model.spec.shape, model.spec.outputs) == ((3, 6, 8), 5)
    torch.testing.assert_close(model(IMAGES), network(IMAGES).detach())
    with pytest.raises(InputError, match="takes images of shape"):
        model(IMAGES[..., :7])


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_an_int8_answer_is_close_and_ignores_the_rest_of_the_batch(network, tmp_path, kind):
    plain, small = export_onnx(network, IMAGES, tmp_path / "m.onnx"), tmp_path / "int8.onnx"
    if kind == "static":
        batches = iter([{"images": IMAGES.numpy()}])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        quantization.quantize_static(plain, small, reader, op_types_to_quantize=["Conv", "Gemm"])
    else:
        quantization.quantize_dynamic(plain, small, weight_type=quantization.QuantType.QUInt8)
    model = load_model(small)
    assert 0 < (model(IMAGES) - network(IMAGES)).abs().max() < 0.1
    assert torch.equal(model(IMAGES)[:1], model(IMAGES[:1]))


def test_a_gradient_attack_on_onnx_is_refused(network, tmp_path):
    model = load_model(export_onnx(network, IMAGES, tmp_path / "m.onnx"))
    with pytest.raises(NoGradientsError):
        PGD()(model, IMAGES, network(IMAGES).argmax(1), Threat("linf", 0.1))


@pytest.mark.parametrize("fixed", [False, True])
def test_an_exported_program_gives_logits_and_gradients(network, archive, tmp_path, fixed):
    (path := tmp_path / "m.pt2").write_bytes(exported(network) if fixed else archive)
    model = load_model(path)
    assert (model.spec.shape, model.spec.outputs) == ((3, 6, 8), 5)
    for images in IMAGES.clone().requires_grad_(), IMAGES[:1].clone().requires_grad_():
        answers = model(images), network(images)
        torch.testing.assert_close(*answers)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), images)[0] for z in answers))


def test_no_pickle_in_an_archive_runs(network, archive, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Touches(), pickled := io.BytesIO())
    path = rewritten(archive, tmp_path / "m.pt2", "inputs/model.pt", lambda _: pickled.getvalue())
    torch.testing.assert_close(load_model(path)(IMAGES), network(IMAGES))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("ending", "old", "new", "message"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "pickle"),
        ("model.json", b"torch.ops.aten.linear.default", b"torch.load", "not a plain"),
        ("model.json", b"aten.linear", b"aten.save", "not a plain"),
        ("model.json", b"aten.linear", b"aten.from_file", "not a plain"),
        ("model.json", b'"major": 8', b'"major": 9', "version 9"),
    ],
)
def test_an_archive_that_needs_more_is_refused(archive, tmp_path, ending, old, new, message):
    path = rewritten(archive, tmp_path / "m.pt2", ending, lambda text: text.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_model(path)


def test_an_export_in_training_mode_is_refused(tmp_path):
    (tmp_path / "m.pt2").write_bytes(exported(Network()))
    with pytest.raises(InputError, match="training mode"):
        load_model(tmp_path / "m.pt2")


def test_truncated_files_are_named(network, archive, tmp_path):
    whole = export_onnx(network, IMAGES, tmp_path / "m.onnx").read_bytes()
    for name, content in ("cut.onnx", whole), ("cut.pt2", archive):
        (tmp_path / name).write_bytes(content[: len(content) // 2])
        with pytest.raises(InputError, match=name):
            load_model(tmp_path / name)
