"""DenseNet-BC (Huang et al. 2017, arXiv:1608.06993). Attribute names match the ODIN authors' weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class DenseLayer(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(width, 4 * growth, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(4 * growth)
        self.conv2 = nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        bottleneck = self.conv1(F.relu(self.bn1(x), inplace=True))
        return torch.cat([x, self.conv2(F.relu(self.bn2(bottleneck), inplace=True))], 1)


class DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int, layer_count: int) -> None:
        super().__init__()
        self.layer = nn.Sequential(*(DenseLayer(width + i * growth, growth) for i in range(layer_count)))
        self.width = width + layer_count * growth

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class Transition(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(width, width // 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # Averaging commutes with a 1×1 convolution, and doing it first saves three quarters of the work.
        return self.conv1(F.avg_pool2d(F.relu(self.bn1(x), inplace=True), 2))


class DenseNet(nn.Module):
    """Maps images (N, `channels`, 32, 32) to logits (N, `classes`). Each dense layer adds `growth` channels."""

    def __init__(self, classes: int, channels: int = 3, depth: int = 100, growth: int = 12) -> None:
        super().__init__()
        layer_count = (depth - 4) // 6
        self.conv1 = nn.Conv2d(channels, 2 * growth, 3, padding=1, bias=False)
        self.block1 = DenseBlock(2 * growth, growth, layer_count)
        self.trans1 = Transition(self.block1.width)
        self.block2 = DenseBlock(self.block1.width // 2, growth, layer_count)
        self.trans2 = Transition(self.block2.width)
        self.block3 = DenseBlock(self.block2.width // 2, growth, layer_count)
        self.bn1 = nn.BatchNorm2d(self.block3.width)
        self.fc = nn.Linear(self.block3.width, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.trans2(self.block2(self.trans1(self.block1(self.conv1(x))))))
        # A fixed window, as in the authors' network: global pooling moves the FPR95 of 36×36 crops by 10 points.
        return self.fc(F.avg_pool2d(F.relu(self.bn1(x), inplace=True), 8).flatten(1))
