"""Exports stock models with PyTorch's two exporters. Run it as a script to fill a folder ahead of time:

python tests/heavy/torch_models.py FOLDER [NAME]...
"""

import sys
from pathlib import Path

import torch
from torch import nn


class ConvUnit(nn.Sequential):
    def __init__(self, inputs, outputs, kernel=1, stride=1):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        super().__init__(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class C2f(nn.Module):
    """Splits its channels, works on one half, and joins every intermediate result."""

    def __init__(self, inputs, outputs, depth=1):
        super().__init__()
        half = outputs // 2
        self.widen = ConvUnit(inputs, outputs)
        self.steps = nn.ModuleList(
            nn.Sequential(ConvUnit(half, half, 3), ConvUnit(half, half, 3)) for _ in range(depth)
        )
        self.join = ConvUnit((2 + depth) * half, outputs)

    def forward(self, x):
        parts = list(self.widen(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]))
        return self.join(torch.cat(parts, 1))


class Sppf(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.narrow, self.join = ConvUnit(channels, channels // 2), ConvUnit(2 * channels, channels)

    def forward(self, x):
        parts = [self.narrow(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.join(torch.cat(parts, 1))


class Decode(nn.Module):
    """Turns three maps into boxes and scores for 8400 anchors, through a distribution over 16 distances."""

    def __init__(self, size):
        super().__init__()
        self.expectation = nn.Conv2d(16, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(16.0).view(1, 16, 1, 1)
        cells = [
            (x + 0.5, y + 0.5, s) for s in (8, 16, 32) for y in range(size // s) for x in range(size // s)
        ]
        self.register_buffer("centres", torch.tensor(cells).T[None, :2].contiguous())
        self.register_buffer("strides", torch.tensor(cells).T[2:].contiguous())

    def forward(self, maps):
        batch, channels = maps[0].shape[:2]
        joined = torch.cat([x.view(batch, channels, -1) for x in maps], 2)
        bins, scores = joined.split((64, channels - 64), 1)
        bins = bins.view(batch, 4, 16, -1).transpose(2, 1).softmax(1)
        before, after = self.expectation(bins).view(batch, 4, -1).chunk(2, 1)
        low, high = self.centres - before, self.centres + after
        return torch.cat((torch.cat(((low + high) / 2, high - low), 1) * self.strides, scores.sigmoid()), 1)


class Detector(nn.Module):
    """In the style of YOLOv8n."""

    def __init__(self, size=640, classes=80):
        super().__init__()

        def stage(inputs, outputs, depth):
            return nn.Sequential(ConvUnit(inputs, outputs, 3, 2), C2f(outputs, outputs, depth))

        def head(inputs, outputs):
            last = nn.Conv2d(outputs, outputs, 1)
            return nn.Sequential(ConvUnit(inputs, outputs, 3), ConvUnit(outputs, outputs, 3), last)

        self.p3 = nn.Sequential(ConvUnit(3, 16, 3, 2), stage(16, 32, 1), stage(32, 64, 2))
        self.p4 = stage(64, 128, 2)
        self.p5 = nn.Sequential(stage(128, 256, 1), Sppf(256))
        self.up = nn.Upsample(scale_factor=2)
        self.neck = nn.ModuleList([C2f(384, 128), C2f(192, 64), C2f(192, 128), C2f(384, 256)])
        self.down = nn.ModuleList([ConvUnit(64, 64, 3, 2), ConvUnit(128, 128, 3, 2)])
        self.boxes = nn.ModuleList(head(width, 64) for width in (64, 128, 256))
        self.scores = nn.ModuleList(head(width, classes) for width in (64, 128, 256))
        self.decode = Decode(size)

    def forward(self, x):
        p3 = self.p3(x)
        p4 = self.p4(p3)
        p5 = self.p5(p4)
        p4 = self.neck[0](torch.cat((self.up(p5), p4), 1))
        p3 = self.neck[1](torch.cat((self.up(p4), p3), 1))
        p4 = self.neck[2](torch.cat((self.down[0](p3), p4), 1))
        p5 = self.neck[3](torch.cat((self.down[1](p4), p5), 1))
        heads = zip((p3, p4, p5), self.boxes, self.scores, strict=True)
        return self.decode([torch.cat((boxes(p), scores(p)), 1) for p, boxes, scores in heads])


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


def awaken(model, size=224):
    """Make a freshly initialised network depend on its input, as a trained one does.

    Its batch norms hold no statistics, so its signal dies out or explodes. They take those of varied images.
    A positive shift keeps the activations nearly linear, as otherwise depth would amplify every rounding.
    """
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.3, 0.6)
            nn.init.uniform_(layer.bias, 0.3, 0.9)
    coarse = nn.functional.interpolate(torch.randn(8, 3, 4, 4), size=size)
    with torch.no_grad():
        model.train()(0.5 * coarse + 0.5 * torch.randn(8, 3, size, size) + 0.5 * torch.randn(8, 3, 1, 1))
    return model


def from_torchvision(name):
    import torchvision

    return awaken(torchvision.models.get_model(name))


def from_timm(name, pretrained=False):
    import timm

    model = timm.create_model(name, pretrained=pretrained)
    return model if pretrained else awaken(model)


def from_transformers(name):
    from transformers import AutoModelForImageClassification

    return Logits(AutoModelForImageClassification.from_pretrained(name))


MODELS = {
    "hf-resnet50": lambda: from_transformers("microsoft/resnet-50"),
    "timm-resnet18": lambda: from_timm("resnet18.a1_in1k", pretrained=True),
    "tv-resnet18": lambda: from_torchvision("resnet18"),
    "tv-resnet50": lambda: from_torchvision("resnet50"),
    "tv-mobilenetv2": lambda: from_torchvision("mobilenet_v2"),
    "tv-mobilenetv3": lambda: from_torchvision("mobilenet_v3_large"),
    "tv-efficientnetb0": lambda: from_torchvision("efficientnet_b0"),
    "timm-mobilenetv3": lambda: from_timm("mobilenetv3_small_100"),
    "timm-efficientnetb0": lambda: from_timm("tf_efficientnet_b0"),  # with TensorFlow's uneven padding
    "detector": lambda: awaken(Detector(), 640),
    "transformer": lambda: from_timm("vit_tiny_patch16_224"),
}


def export(name, folder):
    """Write NAME.onnx. A name that ends in "-dynamo" uses the newer exporter, and external weights."""
    torch.manual_seed(0)
    stem = name.removesuffix("-dynamo")
    size = 640 if stem == "detector" else 224
    options = {"dynamo": True} if stem != name else {"dynamo": False, "opset_version": 17}
    path = Path(folder) / f"{name}.onnx"
    model, example = MODELS[stem]().eval(), torch.randn(1, 3, size, size)
    torch.onnx.export(model, (example,), path, input_names=["input"], output_names=["output"], **options)
    return path


if __name__ == "__main__":
    for chosen in sys.argv[2:] or [*MODELS, *(f"{stem}-dynamo" for stem in MODELS)]:
        print(export(chosen, sys.argv[1]), flush=True)
