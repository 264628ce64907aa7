"""Times MSDNet, MOOD, Generalized ODIN and Mahalanobis's step beside plain PyTorch, on a CPU.

Each row is at a usual number of 32×32 images and at ten times as many. The plain versions use the
same networks, in float32, as a script would write them. `--compile` adds minutes.
"""

import argparse
import io
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import stock
from measure import header, row
from mpt_sweep import hardware
from mpt_sweep.data import named
from mpt_sweep.data.images import Images, Shape, as_rgb
from mpt_sweep.device_images import DeviceImages, to_input
from mpt_sweep.evaluation.entry import build_detector
from mpt_sweep.evaluation.png import png_sizes
from mpt_sweep.models.build import build_model
from mpt_sweep.planning.components import parse_component
from mpt_sweep.planning.compose import compose
from mpt_sweep.training.accelerate import Acceleration
from mpt_sweep.training.trainer import Trainer

CPU, BATCH, CLASSES = torch.device("cpu"), 64, 10
# From N×32×32×3 bytes to anything.
Work = Callable[[np.ndarray], object]


def training(loss: str, compiled: bool) -> tuple[Work, Work]:
    overrides = f"model=msdnet loss={loss} optimizer=adamw lr=0.001 clip=1 prior_ratio=0.125"
    [point] = compose([*overrides.split(), f"batch_size={BATCH}", "epochs=1000"]).points
    data = Images(photos(BATCH), np.arange(BATCH) % CLASSES, tuple(map(str, range(CLASSES))))
    fast = Acceleration(bfloat16=hardware.has_bfloat16(CPU), compile=compiled)
    trainer = Trainer(point.settings, DeviceImages.of(data, CPU), fast)
    network = build_model(point.settings.model, CLASSES, 0, (32, 32))
    optimizer, labels = torch.optim.AdamW(network.parameters()), torch.tensor(data.labels)

    def plain(pixels: np.ndarray) -> None:
        for images in stock.to_floats(pixels).split(BATCH):
            if loss == "joint_ce":
                images = torch.cat([images, 2 * torch.rand_like(images[: BATCH // 8]) - 1])
            name, alpha = ("joint_ce", 4) if loss == "joint_ce" else ("conditional_ce", 1)
            exits = network.at_exits(images).unbind(dim=1)
            optimizer.zero_grad()
            sum(stock.objective(name, each, labels, alpha) for each in exits).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()

    return lambda pixels: [trainer.advance() for _ in range(len(pixels) // BATCH)], plain


def written_sizes(pixels: np.ndarray) -> list[int]:
    files = [io.BytesIO() for _ in pixels]
    for image, file in zip(pixels, files, strict=True):
        Image.fromarray(image).save(file, "PNG", compress_level=9)
    return [file.tell() for file in files]


def scoring(model: dict, detector: dict, plain: Callable[..., object]) -> tuple[Work, Work]:
    """What `predict` runs, and the plain score of a network, a batch and the batch's bytes."""
    spec, sample = parse_component("model", model), to_input(torch.tensor(photos(BATCH)))
    ours, theirs = (build_model(spec, CLASSES, 0, (32, 32)).eval() for _ in range(2))
    hardware.place(ours, spec, CPU, hardware.inference_layout(spec))
    built = build_detector(parse_component("detector", detector), ours, sample[:2], CLASSES)
    if built.needs_fit:
        size = 5 if detector["name"] == "mood" else ours.head.in_features
        built.fit(torch.randn(4 * size, size).double(), torch.arange(4 * size) % CLASSES, CPU)

    @torch.no_grad()
    def score(pixels: np.ndarray) -> object:
        return [built.alone(ours, to_input(each)) for each in torch.tensor(pixels).split(BATCH)]

    def score_plainly(pixels: np.ndarray) -> None:
        for batch in np.split(pixels, len(pixels) // BATCH):
            plain(theirs, stock.to_floats(batch), batch)

    return score, score_plainly


@torch.no_grad()
def plain_mood(network: nn.Module, images: Tensor, pixels: np.ndarray) -> Tensor:
    exits = ((torch.tensor(written_sizes(pixels)) - 1) // 540).clamp(max=4)
    return network.at_exits(images).logsumexp(dim=2).gather(1, exits[:, None])


def plain_step(
    score: Callable[[nn.Module, Tensor], Tensor], network: nn.Module, images: Tensor, _: object
) -> Tensor:
    score(network, network.backbone(images.requires_grad_())).sum().backward()
    with torch.no_grad():
        return score(network, network.backbone(images + 0.006 * images.grad.sign()))


def top_cosine(network: nn.Module, features: Tensor) -> Tensor:
    return functional.cosine_similarity(features[:, None], network.head.weight, dim=2).amax(dim=1)


def nearest_class(network: nn.Module, features: Tensor) -> Tensor:
    gaps = features[:, None] - network.head.weight
    return -(gaps @ torch.eye(features.shape[1]) * gaps).sum(dim=2).amin(dim=1)


def photos(count: int) -> np.ndarray:
    pixels = as_rgb("photos", named.photos(None).pixels, Shape(32, 32))
    return pixels[np.arange(count) % len(pixels)]


def cases(compiled: bool) -> Iterator[tuple[str, int, Work, Work]]:
    """A name, the usual number of images, our work and the plain one."""
    for loss in ("cross_entropy", "joint_ce"):
        yield f"msdnet, training by {loss}", BATCH, *training(loss, compiled)

    def sizes(pixels: np.ndarray) -> object:
        return [png_sizes(each) for each in torch.tensor(pixels).split(BATCH)]

    yield "PNG sizes", 16 * BATCH, sizes, written_sizes
    yield "msdnet, mood", 2 * BATCH, *scoring({"name": "msdnet"}, {"name": "mood"}, plain_mood)
    for name, head, score in (
        ("godin", "godin", top_cosine),
        ("mahalanobis", "layer_norm", nearest_class),
    ):
        model, detector = {"name": "compact", "head": head}, {"name": name, "eps": 0.006}
        both = scoring(model, detector, partial(plain_step, score))
        yield f"compact, {name} with a step", BATCH, *both


def rate(work: Work, pixels: np.ndarray) -> float:
    started = time.perf_counter()
    work(pixels)
    return len(pixels) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="as a long run of msdnet is")
    compiled = parser.parse_args().compile
    hardware.tune_process(CPU)
    print(f"{hardware.describe(CPU)}, {torch.get_num_threads()} threads; images a second")
    header("work", "images", "mpt-sweep", "plain PyTorch", "ratio")
    for name, usual, *works in cases(compiled):
        for work in works:
            work(photos(BATCH))
        for count in (usual, 10 * usual):
            ours, plain = (rate(work, photos(count)) for work in works)
            row(name, f"{count:,}", f"{ours:,.0f}", f"{plain:,.0f}", f"{ours / plain:.1f}")


if __name__ == "__main__":
    main()
