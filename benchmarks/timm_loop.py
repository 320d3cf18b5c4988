"""The baseline of `oodlab predict`: a plain float32 timm loop. python timm_loop.py DIRECTORY DEVICE"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

TRANSFORM = transforms.Compose(
    [
        transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


class ImageFiles(Dataset):
    def __init__(self, directory: str) -> None:
        self.paths = sorted(Path(directory).iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return TRANSFORM(Image.open(self.paths[index]).convert("RGB"))


@torch.inference_mode()
def main(directory: str, device: str) -> None:
    network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval().to(device)
    options = {"batch_size": 128, "num_workers": 8, "pin_memory": True} if device == "cuda" else {"batch_size": 8}
    loader = DataLoader(ImageFiles(directory), **options)
    torch.cat([network(batch.to(device, non_blocking=True)) for batch in loader]).cpu()


if __name__ == "__main__":
    main(*sys.argv[1:])
