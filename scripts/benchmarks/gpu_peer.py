"""The GPU peer: torch.compile in fp16, channels-last, replayed as a CUDA graph."""

from collections.abc import Callable

import binary_transformers
import numpy as np
import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]


def module_forward(module: nn.Module) -> Forward:
    """A module over float32 NCHW images."""
    module = module.to("cuda", torch.half, memory_format=torch.channels_last)
    return lambda images: module(images.to(torch.half, memory_format=torch.channels_last))


class _FusedAttention(nn.Module):
    """PyTorch's fused kernel can't binarise attention's weights, so here it is spared that work."""

    def __init__(self, binary: binary_transformers.Attention) -> None:
        super().__init__()
        self.parts, self.output = binary.parts, binary.output

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        split = (
            part(x).unflatten(2, (-1, binary_transformers.HEAD_CHANNELS)) for part in self.parts
        )
        queries, keys, values = (each.transpose(1, 2) for each in split)
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, mask)
        return self.output(mixed.transpose(1, 2).flatten(2))


def transformer_forward(name: str) -> Forward:
    module = binary_transformers.NETWORKS[name]().eval()
    for block in module.blocks:
        block.attention = _FusedAttention(block.attention)
    takes_ids = isinstance(module, binary_transformers.Bert)
    return module.to("cuda", torch.half) if takes_ids else module_forward(module)


class Peer:
    """Compiled for one batch of images. Capture it when the GPU is quiet, as cuDNN tunes then."""

    def __init__(self, forward: Forward, images: np.ndarray) -> None:
        torch.backends.cudnn.benchmark = True
        torch._dynamo.config.cache_size_limit = 64
        self._compiled = torch.compile(forward, dynamic=False)
        self._images = images
        with torch.no_grad():
            self._compiled(torch.from_numpy(images).cuda())
        torch.cuda.empty_cache()

    def _captured(self, work: Callable[[], object]) -> Callable[[], None]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.no_grad():
            with torch.cuda.stream(stream):
                work()
            with torch.cuda.graph(graph):
                work()
        current = torch.cuda.current_stream()

        def replay() -> None:
            graph.replay()
            current.synchronize()

        return replay

    def on_gpu(self, images: Tensor) -> Callable[[], None]:
        """The graph reads this very tensor, and leaves its result in place."""
        return self._captured(lambda: self._compiled(images))

    def on_host(self) -> Callable[[np.ndarray], np.ndarray]:
        """NumPy in and out, through pinned memory, with both copies inside the graph."""
        staged = torch.from_numpy(self._images).pin_memory()
        uploaded = staged.cuda()
        with torch.no_grad():
            scores = torch.empty(self._compiled(uploaded).shape, pin_memory=True)
        replay = self._captured(
            lambda: scores.copy_(
                self._compiled(uploaded.copy_(staged, non_blocking=True)), non_blocking=True
            )
        )
        given, returned, batch = staged.numpy(), scores.numpy(), len(staged)

        def predict(images: np.ndarray) -> np.ndarray:
            given[: len(images)] = images
            replay()
            return returned[: len(images)].copy()

        def predict_many(images: np.ndarray) -> np.ndarray:
            if len(images) <= batch:
                return predict(images)
            return np.vstack(
                [predict(images[at : at + batch]) for at in range(0, len(images), batch)]
            )

        return predict_many
