"""Wide residual networks with pre-activation blocks (Zagoruyko & Komodakis 2016, arXiv:1605.07146)."""

from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.errors import OodlabError


class WideBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(in_channels, width, 1, stride, bias=False) if in_channels != width else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.relu(self.bn1(x), inplace=True)
        residual = self.conv2(F.relu(self.bn2(self.conv1(activated)), inplace=True))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


class WideResNet(nn.Module):
    """WRN-`depth`-`widen`: maps images (N, `channels`, 32, 32) to logits (N, `classes`)."""

    def __init__(self, classes: int, channels: int = 3, depth: int = 28, widen: int = 10) -> None:
        super().__init__()
        if depth < 10 or (depth - 4) % 6:
            raise OodlabError(f"The depth of a wide ResNet must be 6n + 4 (10, 16, 22, ...), got depth={depth}.")

        def build_stage(in_channels: int, width: int, stride: int) -> nn.Sequential:
            later_blocks = (WideBlock(width, width, 1) for _ in range((depth - 4) // 6 - 1))
            return nn.Sequential(WideBlock(in_channels, width, stride), *later_blocks)

        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.block1 = build_stage(16, 16 * widen, 1)
        self.block2 = build_stage(16 * widen, 32 * widen, 2)
        self.block3 = build_stage(32 * widen, 64 * widen, 2)
        self.bn1 = nn.BatchNorm2d(64 * widen)
        self.fc = nn.Linear(64 * widen, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(F.avg_pool2d(F.relu(self.bn1(x), inplace=True), 8).flatten(1))
