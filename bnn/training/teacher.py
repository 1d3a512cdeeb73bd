"""A small float ResNet. It learns in seconds, and its doubts then guide the binary network."""

from torch import Tensor, nn


def _conv(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_conv(channels, channels), _conv(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class Teacher(nn.Module):
    """Takes uint8 NHWC images of at least SMALLEST_SIDE pixels each way."""

    SMALLEST_SIDE = 8

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _conv(channels, 64),
            _conv(64, 128, pool=True),
            _Residual(128),
            _conv(128, 256, pool=True),
            _conv(256, 512, pool=True),
            _Residual(512),
        )
        self.head = nn.Linear(512, classes, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        features = self.features((images.permute(0, 3, 1, 2).float() - 128) / 64)
        return self.head(features.flatten(2).max(dim=2).values).float() / 8
