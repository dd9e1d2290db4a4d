"""Gradients of whole models agree with PyTorch's, by every weight that both have."""

import numpy as np
import onnx
import ort_mlx
import pytest
from harness import CORPUS, normal, on_mlx
from onnx import numpy_helper

pytestmark = pytest.mark.full

TOKENS = np.random.default_rng(0).integers(1000, 20000, (2, 19))
TEXT = {"input_ids": TOKENS, "attention_mask": (np.arange(19) < [[19], [11]]).astype("i8")}
PICTURE = {"pixel_values": np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("f4")}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
# In the corpus and on the Hub; its class, its sizes and its feed.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "BertModel", MINILM, TEXT),
    "distilgpt2": ("distilbert/distilgpt2", "GPT2LMHeadModel", {"n_layer": 6, "use_cache": False}, TEXT),
    "vit-opset23": ("google/vit-base-patch16-224", "ViTForImageClassification", {}, PICTURE),
    "resnet50": ("microsoft/resnet-50", "ResNetForImageClassification", {}, PICTURE),
}


def with_norms_folded(net):
    """As exporters leave it."""
    import torch

    for it in list(net.modules()):
        if isinstance(getattr(it, "normalization", None), torch.nn.BatchNorm2d):
            it.convolution = torch.nn.utils.fuse_conv_bn_eval(it.convolution, it.normalization)
            it.normalization = torch.nn.Identity()
    return net.requires_grad_()


def counterparts(model, net):
    """For each initializer with the values of one parameter: that, and whether it is transposed."""
    own, found = [(it, it.detach().numpy()) for it in net.parameters()], {}
    for tensor in (it for it in model.graph.initializer if it.data_type == onnx.TensorProto.FLOAT):
        array = numpy_helper.to_array(tensor)
        same = [
            (parameter, is_turned)
            for parameter, values in own
            for is_turned, it in enumerate([values, values.T][: 1 + (values.ndim == 2)])
            if it.shape == array.shape
            and np.isclose(it.flat[1], array.flat[1])
            and np.allclose(it, array, 1e-4)
        ]
        found |= {tensor.name: same[0]} if len(same) == 1 else {}
    return found


def take_our_side_of_each_kink(model, net, feed):
    """Rounding puts a few of millions of values on the other side of 0, where a ReLU's gradient jumps."""
    import torch

    if not (names := [it.output[0] for it in model.graph.node if it.op_type == "Relu"]):
        return
    model.graph.output.extend(onnx.ValueInfoProto(name=it) for it in names)
    ours = iter(on_mlx(model).run(names, feed))

    def follow(_, inputs, __):
        [x], passes = inputs, torch.tensor(next(ours) > 0)
        assert (x[passes != (x > 0)].abs() < 1e-5 * x.abs().max()).all()
        return x * passes

    for it in net.modules():
        if isinstance(it, torch.nn.ReLU):
            it.register_forward_hook(follow)


def assert_agree(path, net, feed):
    import torch

    model, tensors = onnx.load(path), {name: torch.tensor(it) for name, it in feed.items()}
    sources = counterparts(model, net)
    sources |= {name: (it.requires_grad_(), False) for name, it in tensors.items() if it.is_floating_point()}
    result = net(**tensors)[0]
    slope = normal(*result.shape) * feed.get("attention_mask", np.ones(1))[..., None].astype("f4")
    result.backward(torch.tensor(slope))
    others = {"token_type_ids": TOKENS * 0, "position_ids": np.tile(np.arange(19), (2, 1))}
    feed = {it.name: (feed | others).get(it.name, np.zeros((2, 12, 0, 64))) for it in model.graph.input}
    got, sums = ort_mlx.gradient(path, model.graph.output[0].name, sources)(feed, slope)[1], {}
    for name, (source, is_turned) in sources.items():
        # An export may hold a tied weight twice.
        sums[source] = sums.get(source, 0) + (got[name].T if is_turned else got[name])
    # A key's bias has the gradient 0, up to rounding.
    least = 0.1 * np.median([it.grad.abs().max() for it in sums])
    shares = [
        np.abs(it - of.grad.numpy()).max() / max(float(of.grad.abs().max()), least) for of, it in sums.items()
    ]
    print(f"{len(shares)} gradients differ by at most {max(shares):.1e} of their largest")
    assert len(shares) >= 0.75 * len(list(net.parameters())) and max(shares) <= 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_real_weights(name):
    import transformers

    repo, kind, _, feed = MODELS[name]
    net = getattr(transformers, kind).from_pretrained(repo).eval()
    take_our_side_of_each_kink(onnx.load(path := CORPUS / name / "model.onnx"), net, feed)
    assert_agree(path, with_norms_folded(net), feed)


@pytest.mark.parametrize("name", MODELS)
def test_drawn_weights_which_need_no_download(name, tmp_path):
    import torch
    import transformers

    _, kind, sizes, feed = MODELS[name]
    torch.manual_seed(0)
    net = (kind := getattr(transformers, kind))(kind.config_class(**sizes)).eval()
    # Among millions of drawn activations, rounding puts a few on the other side of a ReLU's kink.
    for it in [it for it in net.modules() if isinstance(getattr(it, "activation", None), torch.nn.ReLU)]:
        it.activation = torch.nn.SiLU()
    for it in with_norms_folded(net).parameters():
        it.data += 0.02 * torch.randn_like(it) * (it.ndim == 1)

    class FirstOutput(torch.nn.Module):
        def forward(self, *values):
            return self.net(**dict(zip(feed, values)))[0]

    (exported := FirstOutput().eval()).net = net
    given = tuple(map(torch.tensor, feed.values()))
    torch.onnx.export(exported, given, path := tmp_path / "model.onnx", input_names=list(feed), dynamo=False)
    assert_agree(path, net, feed)
