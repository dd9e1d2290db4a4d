"""Diffusion and detection models at their real sizes, exported from PyTorch with drawn weights."""

from pathlib import Path

import numpy as np
from corpus import Feed, Model

CLASSES = 80


def _export(net: object, inputs: Feed, outputs: list[str], free: dict[str, list[int]], path: Path) -> None:
    import torch

    axes = {name: {axis: f"{name}{axis}" for axis in it} for name, it in free.items()}
    with torch.no_grad():
        # Norms begin with equal weights, which the exporter would merge and a comparison would not test.
        for vector in (it for it in net.parameters() if it.ndim == 1):
            vector += 0.05 * torch.randn_like(vector)
        torch.onnx.export(
            net.eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def _normal(*shape: int, dtype: str = "f2") -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def unet_feed(batch: int, side: int) -> Feed:
    sample, text = _normal(batch, 4, side, side), _normal(batch, 77, 768)
    return {"sample": sample, "timestep": np.float16([500]), "encoder_hidden_states": text}


def unet(path: Path) -> None:
    """Stable Diffusion 1.5's, in float16."""
    import torch
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    free = {"sample": [0, 2, 3], "encoder_hidden_states": [0], "noise": [0, 2, 3]}
    _export(UNet2DConditionModel(cross_attention_dim=768).half(), unet_feed(2, 8), ["noise"], free, path)


def vae(path: Path) -> None:
    """Its decoder."""
    import torch
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {
        f"{way.lower()}_block_types": [f"{way}{part}coderBlock2D"] * 4
        for way, part in [("Down", "En"), ("Up", "De")]
    }
    net = AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2).half()
    net.forward = net.decode
    _export(
        net, {"latents": _normal(1, 4, 4, 4)}, ["image"], dict.fromkeys(["latents", "image"], (0, 2, 3)), path
    )


def detector(path: Path) -> None:
    """One stage, as in YOLO: a ResNet-18, a feature pyramid, a box for each cell, and suppression."""
    import torch
    from torch import nn
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    class Suppress(torch.autograd.Function):
        @staticmethod
        def forward(_, boxes, scores):
            return torch.zeros(1, 3, dtype=torch.int64)

        @staticmethod
        def symbolic(graph, boxes, scores):
            limits = (graph.op("Constant", value_t=torch.tensor([it])) for it in (100, 0.45, 0.25))
            return graph.op("NonMaxSuppression", boxes, scores, *limits)

    class Detector(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.features = resnet_fpn_backbone(
                backbone_name="resnet18", weights=None, returned_layers=[2, 3, 4]
            )
            tower = [nn.Conv2d(256, 256, 3, padding=1), nn.GroupNorm(32, 256), nn.SiLU()]
            self.spread = nn.GroupNorm(CLASSES, CLASSES, affine=False)
            self.head = nn.Sequential(*tower, nn.Conv2d(256, 4 + CLASSES, 1))

        def forward(self, images):
            boxes, scores = [], []
            for stride, level in zip((8, 16, 32), self.features(images).values()):
                found = self.head(level)
                cells = torch.meshgrid(*(torch.arange(it) for it in found.shape[2:]), indexing="ij")
                centres, reach = torch.stack(cells).float()[None], found[:, :4].exp() * 2
                boxes.append(
                    torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1).flatten(2) * stride
                )
                # Whatever the weights, some hundreds pass, with scores far apart.
                scores.append((self.spread(found[:, 4:]).flatten(2) * 3 - 11.5).sigmoid())
            boxes, scores = torch.cat(boxes, 2).transpose(1, 2), torch.cat(scores, 2)
            image, kind, place = Suppress.apply(boxes, scores).unbind(1)
            return boxes[image, place], scores[image, kind, place], kind

    torch.manual_seed(0)
    outputs = ["boxes", "scores", "classes"]
    free = {"images": [0, 2, 3]} | dict.fromkeys(outputs, (0,))
    _export(Detector(), {"images": _normal(1, 3, 64, 64, dtype="f4")}, outputs, free, path)


MODELS = [
    Model("sd-unet-fp16", "diffusers", unet, lambda _: [unet_feed(1, 8), unet_feed(2, 16)], export=True),
    Model(
        "sd-vae-fp16",
        "diffusers",
        vae,
        lambda _: [{"latents": _normal(1, 4, 6, n)} for n in (4, 8)],
        export=True,
    ),
    Model(
        "detector",
        "torchvision",
        detector,
        lambda _: [{"images": _normal(n, 3, 320 // n, 256, dtype="f4")} for n in (1, 2)],
        export=True,
    ),
]
