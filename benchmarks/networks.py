"""ResNet-18 and ResNet-50 compressed whole, single layers' speed, and rings with 8-bit cores."""

import copy
import time
from functools import cache, partial

import harness
import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

from tenfold import nn

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


@cache
def load_resnet(depth=18):
    return AutoModelForImageClassification.from_pretrained(f"microsoft/resnet-{depth}").eval()


@cache
def load_pixels():
    """One image for each class, in the order of the classes."""
    paths = sorted(
        harness.get_data_path("imagenet-sample").glob("*.jpg"), key=lambda p: int(p.stem)
    )
    return torch.tensor(np.stack([Image.open(path).convert("RGB") for path in paths]))


def load_images(classes):
    return ((load_pixels()[classes].permute(0, 3, 1, 2) / 255 - MEAN) / STD).contiguous()


def create_calibration_batches():
    """The images of the odd classes; those of the even classes are the test set."""
    classes = 2 * torch.randperm(500, generator=torch.manual_seed(0)) + 1
    return [load_images(batch) for batch in classes.split(8)]


@torch.no_grad()
def compute_accuracy(model):
    batches = torch.arange(0, 1000, 2).split(4)
    is_correct = [model(load_images(classes)).logits.argmax(1) == classes for classes in batches]
    return f"{torch.cat(is_correct).float().mean():.1%}"


@torch.no_grad()
def run_inference(model, x, repeat_count):
    for _ in range(repeat_count):
        model(x)


def print_latencies(models):
    harness.print_header("batch", *(f"{name}, ms" for name in models))
    for batch_size, repeat_count in ((1, 10), (32, 1)):
        x = load_images(torch.arange(batch_size))
        times = harness.measure_seconds(
            *(partial(run_inference, m, x, repeat_count) for m in models.values())
        )
        harness.print_row(batch_size, *(1e3 * seconds / repeat_count for seconds in times))


def print_compression(models, steps):
    """Run each (name, source's name, options) of `steps`, and add its result to `models`."""
    harness.print_header(
        "model", "parameters", "MB", "multiplications", "seconds", "CPU seconds", "top-1"
    )
    for name, source, options in steps:
        start = time.process_time()
        seconds, (models[name], report) = harness.time_call(nn.compress, models[source], **options)
        times = round(seconds), round(time.process_time() - start)
        if source == "dense":
            sizes = report.original_params, report.original_bytes / 1e6
            accuracy = compute_accuracy(models[source])
            harness.print_row(
                source, *sizes, report.original_multiplications // 8, "", "", accuracy
            )
        sizes = report.n_params, report.nbytes / 1e6, report.multiplications // 8
        harness.print_row(name, *sizes, *times, compute_accuracy(models[name]))


def measure_calibrated():
    """The integer model is the float one quantised, as `ratio=3, bits=8` does after tuning."""
    batches, models = create_calibration_batches(), {"dense": load_resnet()}
    steps = [
        ("floats", "dense", {"ratio": 3, "calibration": batches}),
        ("bits=8", "floats", {"bits": 8, "calibration": batches[:16]}),
    ]
    print_compression(models, steps)
    print_latencies(models)


def measure_resnet50():
    options = {"ratio": 2, "calibration": create_calibration_batches()[:16]}
    print_compression({"dense": load_resnet(50)}, [("floats", "dense", options)])


def compress_with_tensorly_torch(model, fraction):
    import tltorch

    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (3, 3):
            options = {"factorization": "tucker", "fixed_rank_modes": "spatial"}
            model.set_submodule(name, tltorch.FactorizedConv.from_conv(layer, fraction, **options))
    return model


def measure_weights_alone():
    methods = {
        "dense": lambda model: model,
        "tenfold": lambda model: nn.compress(model, 3)[0],
        "tensorly-torch": lambda model: compress_with_tensorly_torch(model, 0.29),
    }
    harness.print_header("model", "parameters", "seconds", "top-1")
    models = {}
    for name, method in methods.items():
        seconds, models[name] = harness.time_call(method, load_resnet())
        parameter_count = sum(parameter.numel() for parameter in models[name].parameters())
        harness.print_row(name, parameter_count, round(seconds), compute_accuracy(models[name]))
    print_latencies(models)


def measure_layers():
    import tltorch

    harness.print_header(
        "layer", "rank", "input", "dense ms", "tenfold / dense", "tensorly-torch / dense"
    )

    def compare_layers(name, shape, dense, *layers):
        x = torch.randn(shape)
        seconds, _ = harness.time_call(run_inference, dense, x, 2)
        repeat_count = int(np.clip(0.1 / seconds, 1, 300))
        times = harness.measure_seconds(
            *(partial(run_inference, m, x, repeat_count) for m in (dense, *layers))
        )
        fractions = (f"{seconds / times[0]:.2f}" for seconds in times[1:])
        harness.print_row(name, layers[0].rank, shape, 1e3 * times[0] / repeat_count, *fractions)

    for feature_count, rank in ((768, (8, 8, 3)), (768, (50, 50, 3)), (2048, (4, 4, 3))):
        dense = torch.nn.Linear(feature_count, feature_count)
        layer = nn.TuckerLinear.from_linear(dense, rank)
        fraction = layer.model.n_params / feature_count**2
        peer = tltorch.FactorizedLinear(
            layer.in_shape, layer.out_shape, factorization="tucker", rank=fraction
        )
        for row_count in (1, 512):
            compare_layers(
                f"linear {feature_count}", (row_count, feature_count), dense, layer, peer
            )
    for channel_count, side, rank in ((64, 56, 24), (64, 56, 48), (256, 14, 100), (512, 7, 200)):
        dense = torch.nn.Conv2d(channel_count, channel_count, 3, padding=1)
        create_peer = partial(tltorch.FactorizedConv, channel_count, channel_count, 3, 2, padding=1)
        variants = {
            "Tucker": [
                nn.TuckerConv2d.from_conv(dense, (rank, None, rank)),
                create_peer(factorization="tucker", rank=[rank, rank, 3, 3]),
            ],
            "CP": [
                nn.CPConv2d.from_conv(dense, 2 * rank, max_iter=1),
                create_peer(factorization="cp", rank=2 * rank),
            ],
        }
        for _, peer in variants.values():
            peer.reset_parameters()
        if channel_count <= 256:
            variants["ring"] = [nn.RingConv2d.from_conv(dense, min(rank // 4, 10), max_iter=1)]
        for name, layers in variants.items():
            for batch_size in (1, 32):
                shape = batch_size, channel_count, side, side
                compare_layers(f"{name} 3×3, {channel_count}", shape, dense, *layers)


def measure_int8_rings():
    """Rings of rank 10 in the first stage's four convolutions; no other layer is changed."""
    harness.print_header("rings", "largest sensitivity", "top-1 in floats", "with 8-bit cores")
    methods = {"plain ALS": {"method": "als", "max_iter": 1000}, "stable": {}}
    convolutions = {
        name: layer
        for name, layer in load_resnet().named_modules()
        if "stages.0" in name and isinstance(layer, torch.nn.Conv2d)
    }
    for method, options in methods.items():
        layers = {n: nn.RingConv2d.from_conv(c, 10, **options) for n, c in convolutions.items()}
        model, accuracies = copy.deepcopy(load_resnet()), []
        for is_quantized in (False, True):
            for name, layer in layers.items():
                model.set_submodule(name, nn.compress(layer, bits=8)[0] if is_quantized else layer)
            accuracies.append(compute_accuracy(model))
        sensitivity = max(layer.model.sensitivity() for layer in layers.values())
        harness.print_row(method, f"{sensitivity:.2g}", *accuracies)


if __name__ == "__main__":
    harness.run_benchmarks(
        measure_calibrated,
        measure_resnet50,
        measure_weights_alone,
        measure_layers,
        measure_int8_rings,
    )
