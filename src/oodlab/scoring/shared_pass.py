"""The single pass through the classifier that provides the inputs of every detector."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, fx, nn

from oodlab import distributed
from oodlab.data.image_set import ImageSet
from oodlab.detectors.base import Evidence, GradientStep
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.models.code_digest import hash_package_source
from oodlab.models.fusion import optimize_for_inference
from oodlab.progress import create_progress_bar
from oodlab.scoring.batch_parallelism import map_over_cores
from oodlab.scoring.cache import Cache
from oodlab.scoring.devices import get_default_device, has_float64, select_batch_size, select_chunk_size, select_dtype
from oodlab.scoring.embedding_cache import EmbeddingCache
from oodlab.scoring.precision import use_full_precision

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
PACKAGE_DIRECTORY = Path(__file__).parents[1]
GRADIENT_SCALE = 64.0  # keeps small gradients above the subnormal range of float16


class SharedPass:
    """Maps pixels (N, channels, H, W) to `Evidence`, looking up each pass in `cache` before running it.

    It runs one forward pass, one backward pass per temperature, and one more forward pass per gradient step.

    Args:
        classifier: Its weights are copied once, on first use.
        layers: The layers to include in the evidence.
        device: Where the network runs. None selects the accelerator, if there is one.
        cache: None disables caching.
        batch_size: None selects one for the device and the input size. It is halved if device memory runs out.
        evidence_device: Where the evidence is returned. None means `device`, or the CPU if that lacks float64.
        precision: One of `devices.PRECISIONS`.
        encoders: Auxiliary networks, whose outputs are included in the evidence's layers.
    """

    def __init__(
        self,
        classifier: Classifier,
        layers: Iterable[str] = (),
        device: torch.device | None = None,
        cache: Cache | None = None,
        batch_size: int | None = None,
        evidence_device: torch.device | None = None,
        precision: str = "float32",
        encoders: Mapping[str, Classifier] | None = None,
    ) -> None:
        self.classifier = classifier
        self.layers = sorted(set(layers))
        self.device = device or get_default_device()
        self.evidence_device = evidence_device or (self.device if has_float64(self.device) else torch.device("cpu"))
        self.dtype = select_dtype(precision, self.device)
        self.cache = cache or Cache()
        self.batch_size = batch_size
        self._encoder_passes = {
            name: SharedPass(encoder, (), self.device, cache, batch_size, self.evidence_device, precision)
            for name, encoder in (encoders or {}).items()
        }

    def __call__(
        self, pixels: Tensor, steps: Sequence[GradientStep] = (), after_step: Callable[[], object] = lambda: None
    ) -> Evidence:
        with use_full_precision(self.device):
            key = self._compute_cache_key(pixels) if steps or not self._embedding_cache else ""
            pixels = pixels.to(self.device)
            stepped = {step: self.cache.get(f"{key} {step}") for step in steps}
            missing = [step for step, entry in stepped.items() if entry is None]
            outputs, directions = self._get_unperturbed_outputs(key, pixels, {step.temperature for step in missing})
            for step in missing:
                signs = directions[step.temperature]["signs"].to(self.device)
                stepped[step] = {"logits": self._run_network(pixels + step.epsilon * signs)[0]["logits"]}
                self.cache.put(f"{key} {step}", stepped[step] or {})
                after_step()
        if not outputs["logits"].isfinite().all():
            raise OodlabError("The classifier's outputs are not finite. Its weights have diverged or are damaged.")
        output_device = self.evidence_device
        embeddings = {name: encoder_pass(pixels).logits for name, encoder_pass in self._encoder_passes.items()}
        return Evidence(
            pixels.to(output_device),
            outputs["logits"].to(output_device),
            outputs["features"].to(output_device),
            {name: outputs[name].to(output_device) for name in self.layers} | embeddings,
            {step: entry["logits"].to(output_device) for step, entry in stepped.items() if entry},
        )

    def iterate_evidence(self, images: ImageSet, description: str, with_pixels: bool = False) -> Iterator[Evidence]:
        """Yield the evidence for `images`, one chunk at a time. DDP ranks divide the chunks, and each receives all."""

        def extract_chunk(chunk: np.ndarray) -> Evidence:
            evidence = self(images.read_pixels(chunk))
            return evidence if with_pixels else replace(evidence, pixels=torch.empty(0))

        with create_progress_bar(description, len(images)) as progress_bar:
            for evidence in distributed.map_across_ranks(
                extract_chunk, images.iterate_chunks(select_chunk_size(self.classifier, self.device))
            ):
                yield evidence
                progress_bar.update(len(evidence.logits))

    def compute_gradient_norms(self, pixels: Tensor, temperature: float) -> Tensor:
        """Return ‖∇ₓ log S_ŷ(x; T)‖₁ for each image, (N,)."""
        with use_full_precision(self.device):
            outputs, directions = self._get_unperturbed_outputs(self._compute_cache_key(pixels), pixels, {temperature})
        scaled = outputs["logits"].cpu().double() / temperature
        other_probability = (_mask_predicted_class(scaled).logsumexp(1) - scaled.logsumexp(1)).exp()
        return other_probability / temperature * directions[temperature]["norms"].cpu()

    @cached_property
    def _network(self) -> nn.Module:
        return optimize_for_inference(self.classifier, self.layers, self.dtype, self.device)

    @cached_property
    def _embedding_cache(self) -> EmbeddingCache | None:
        if not (self.cache and EmbeddingCache.is_applicable(self.classifier, self.layers)):
            return None
        return EmbeddingCache(self.classifier, self.layers, self.cache, f"{self.device.type} {self.dtype}")

    @cached_property
    def _cache_key_prefix(self) -> str:
        versions = f"{hash_package_source(PACKAGE_DIRECTORY)} {torch.__version__} {np.__version__}"
        return f"{versions} {self.device.type} {self.dtype} {self.classifier.compute_digest()}"

    def _compute_cache_key(self, pixels: Tensor) -> str:
        if not self.cache:
            return ""
        pixel_hash = hashlib.sha256(pixels.permute(0, 2, 3, 1).contiguous().cpu().numpy().data).hexdigest()
        return f"{self._cache_key_prefix} {list(pixels.shape)} {pixel_hash}"

    def _get_unperturbed_outputs(
        self, key: str, pixels: Tensor, temperatures: set[float]
    ) -> tuple[Tensors, dict[float, Tensors]]:
        if self._embedding_cache and not temperatures:
            return self._embedding_cache.get_outputs(pixels, lambda missing: self._run_network(missing)[0]), {}
        with self.cache.lock_entry(key):
            outputs = self.cache.get(key)
            directions = {t: entry for t in temperatures if (entry := self.cache.get(f"{key} {float(t)}"))}
            missing = sorted(temperatures - set(directions))
            if outputs is None or missing or not outputs.keys() >= set(self.layers):
                outputs, *computed = self._run_network(pixels, missing)
                vectors = {name: tensor for name, tensor in outputs.items() if tensor.ndim == 2}
                self.cache.put(key, vectors)  # feature maps are too large to cache
                for temperature, direction in zip(missing, computed, strict=True):
                    directions[temperature] = direction
                    self.cache.put(f"{key} {float(temperature)}", direction)
        return outputs, directions

    def _run_network(self, pixels: Tensor, temperatures: Sequence[float] = ()) -> list[Tensors]:
        """Return the network's outputs, followed by the gradient's signs and norms at each of `temperatures`."""
        try:
            results = self._run_batches(pixels, temperatures)
        except torch.OutOfMemoryError:
            self.batch_size = min(len(pixels), self.batch_size or len(pixels)) // 2
            if not self.batch_size:
                raise
        else:
            if self.dtype != torch.float16 or _are_finite([results[0]["logits"], *(r["norms"] for r in results[1:])]):
                return results
            log.info("The network overflows float16, so it runs in float32.")
            self.dtype = torch.float32
            del self._network
        return self._run_network(pixels, temperatures)

    def _run_batches(self, pixels: Tensor, temperatures: Sequence[float]) -> list[Tensors]:
        # The activations of an untraced network are read through hooks, which are not thread-safe.
        is_thread_safe = isinstance(self._network, fx.GraphModule) and self.device.type == "cpu"
        map_batches = map_over_cores if is_thread_safe else map
        batch_size = self.batch_size or select_batch_size(self.classifier, self.device, self.dtype, is_thread_safe)
        batches = list(map_batches(partial(self._run_batch, temperatures), pixels.split(batch_size)))
        return [
            {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            for parts in zip(*batches, strict=True)
        ]

    def _run_batch(self, temperatures: Sequence[float], pixels: Tensor) -> list[Tensors]:
        pixels = pixels.to(self.device, copy=True).requires_grad_(bool(temperatures))
        with torch.set_grad_enabled(bool(temperatures)):
            outputs = self._network(pixels)
        directions = [
            _compute_gradient_direction(pixels, outputs["logits"], temperature) for temperature in temperatures
        ]
        return [{name: tensor.detach() for name, tensor in outputs.items()}, *directions]


def _compute_gradient_direction(pixels: Tensor, logits: Tensor, temperature: float) -> Tensors:
    # ∇ log S_ŷ = (1 − S_ŷ)/T · ∇(f_ŷ − Σ wᵢ fᵢ), with w the softmax over the other classes. The first factor
    # is omitted: on a confident image it rounds to 0, which would erase the sign.
    scaled = logits.detach() / temperature
    weights = (-_mask_predicted_class(scaled).softmax(1)).scatter(1, scaled.argmax(1, keepdim=True), 1)
    (gradient,) = torch.autograd.grad(logits, pixels, GRADIENT_SCALE * weights, retain_graph=True)
    return {"signs": gradient.sign().to(torch.int8), "norms": gradient.abs().sum((1, 2, 3)) / GRADIENT_SCALE}


def _mask_predicted_class(logits: Tensor) -> Tensor:
    return logits.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    return bool(torch.stack([tensor.sum() for tensor in tensors]).isfinite().all())
