"""The baseline of the MNIST abnormality experiment: its training alone, as a plain PyTorch loop."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.workloads import DATA_DIRECTORY
from oodlab.data.transforms.distortions import add_noise, apply_blur, rotate_images
from oodlab.models.networks.abnormality import DenseDecoder, build_red_layers
from oodlab.models.networks.mlp import MLP

TRAIN_IMAGE_COUNT, STEPS_PER_EPOCH = 55_000, 429


def train_plain_loop() -> None:
    """Uses the same networks, batches and distortions, with the data in memory as floats."""
    arrays = np.load(DATA_DIRECTORY / "mnist" / "train.npz")
    images, labels = torch.from_numpy(arrays["images"])[:, None] / 255, torch.from_numpy(arrays["labels"])
    network, decoder = MLP(10, 784, scaled_init=False), DenseDecoder(256, (1, 28, 28))
    encoder, red_layers = network.hidden[:2], build_red_layers(1050, summarize=False, dropout=0)

    def run_blue_layers(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        hidden = encoder(x.flatten(1))
        return network.fc(network.hidden[2](hidden)), hidden, (decoder(hidden) - x).flatten(1) ** 2

    def run_optimizer_step(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    optimizer = torch.optim.Adam(nn.ModuleList([network, decoder]).parameters())
    for epoch in range(30):
        optimizer.param_groups[0]["lr"] = 1e-3 if epoch < 20 else 1e-4
        for batch in torch.randperm(TRAIN_IMAGE_COUNT).split(128)[:STEPS_PER_EPOCH]:
            logits, _, residual = run_blue_layers(images[batch])
            run_optimizer_step(optimizer, 0.9 * F.cross_entropy(logits, labels[batch]) + 0.1 * residual.mean())

    optimizer, is_normal = torch.optim.Adam(red_layers.parameters()), (torch.arange(128) < 42).float()
    for _ in range(15 * STEPS_PER_EPOCH):
        clean, noised, blurred, rotated = torch.randint(TRAIN_IMAGE_COUNT, (107,)).split([21, 43, 21, 22])
        parts = [images[clean], images[torch.randint(TRAIN_IMAGE_COUNT, len(images), (21,))]]
        parts += [add_noise(images[noised], labels[noised]), apply_blur(images[blurred], labels[blurred])]
        with torch.no_grad():
            inputs = torch.cat(
                run_blue_layers(torch.cat([*parts, rotate_images(images[rotated], labels[rotated], [0])])), 1
            )
        run_optimizer_step(optimizer, F.binary_cross_entropy_with_logits(red_layers(inputs).squeeze(1), is_normal))
