"""Exports a guard as one ONNX graph."""

import json
import logging
import math
import warnings
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from PIL import Image
from torch import Tensor, nn

from oodlab.data.image_set import convert_to_pixels
from oodlab.data.pixel_values import UNIT_TOLERANCE
from oodlab.data.preprocessing import Preprocessing
from oodlab.detectors import Evidence
from oodlab.detectors.msp import compute_max_softmax
from oodlab.errors import OodlabError, require_choice, summarize_error
from oodlab.files import create_new_file
from oodlab.models.unwrapping import copy_module
from oodlab.scoring.guard import Guard
from oodlab.scoring.onnx_resize import OPSET_VERSION, build_resize_model

log = logging.getLogger(__name__)

OUTPUT_NAMES = ["label", "confidence", "score", "p_value", "known"]
OUT_OF_RANGE_OUTPUTS = (-1, 0, -torch.inf, 0)  # of `OUTPUT_NAMES`, before "known"
INPUT_DESCRIPTIONS = {
    "pixels": "float32 N x C x H x W from 0 to 1, resized and not normalized. "
    "An image with any other value gets label -1, score -inf and known false.",
    "image": "One upright uint8 RGB image of any size, H x W x 3.",
}
VERIFICATION_ASPECT_RATIOS = {2: 1, 4: 0.4, 8: 0.75, 16: 1.5, 64: 3}  # by the side of the noise that is enlarged
MAX_RESIZE_ERROR = 2.5 / 255


class GuardGraph(nn.Module):
    """A guard as one traceable module. Maps pixels (N, channels, H, W) to the tensors (N,) of `OUTPUT_NAMES`."""

    calibration_scores: Tensor
    rank_p_values: Tensor
    threshold: Tensor
    confidence_threshold: Tensor | None

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.classifier, self.detector = copy_module(guard.classifier), copy_module(guard.detector)
        self.offsets = None if guard.offsets is None else copy_module(guard.offsets)
        self.register_buffer("calibration_scores", torch.tensor(guard.calibration.scores, dtype=torch.float64))
        self.register_buffer("rank_p_values", torch.tensor(guard.calibration.rank_p_values))
        # As Python numbers these would be rounded to float32, which is coarser than the gaps between some scores.
        for name in ("threshold", "confidence_threshold"):
            value = getattr(guard.calibration, name)
            self.register_buffer(name, None if value is None else torch.tensor(value, dtype=torch.float64))

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        is_valid = (pixels >= -UNIT_TOLERANCE) & (pixels <= 1 + UNIT_TOLERANCE)  # False for NaN
        is_in_range = is_valid.flatten(1).all(1)
        *values, is_known = self._compute_outputs(torch.where(is_valid, pixels, 0))
        label, confidence, score, p_value = (
            torch.where(is_in_range, value, fill) for value, fill in zip(values, OUT_OF_RANGE_OUTPUTS, strict=True)
        )
        outputs = (label, confidence, score, p_value, is_known & is_in_range)
        return outputs if self.confidence_threshold is None else (*outputs, confidence < self.confidence_threshold)

    def _compute_outputs(self, pixels: Tensor) -> tuple[Tensor, ...]:
        activations = self.classifier.extract_activations(pixels, self.detector.layers)
        activations |= {name: encoder(pixels) for name, encoder in self.detector.encoders.items()}
        evidence = Evidence(pixels, activations["logits"], activations["features"], activations)
        score = self.detector(evidence).double()
        if self.offsets is not None:
            score = score + self.offsets(evidence)
        confidence = compute_max_softmax(activations["logits"])
        p_value = self.rank_p_values[(self.calibration_scores <= score[:, None]).long().sum(1)]
        return activations["logits"].argmax(1), confidence, score, p_value, score >= self.threshold


def export_onnx(guard: Guard, output_path: Path, input_name: str = "pixels") -> None:
    """Write `output_path`, a graph whose input is a key of `INPUT_DESCRIPTIONS`.

    torch stores weights above 1.5 GB in a second file, with ".data" appended to that name.
    """
    require_choice("input_name", input_name, INPUT_DESCRIPTIONS)
    preprocessing = guard.classifier.preprocessing
    if input_name == "image" and preprocessing.value_range:
        black, white = preprocessing.value_range
        raise OodlabError(
            f"The input 'image' is 8-bit, and this guard reads values from {black} to {white} (value_range). Export "
            f"with --input pixels, and pass (value - {black}) / {white - black}, resized and clipped to [0, 1]."
        )
    if not guard.detector.exportable:
        raise OodlabError(
            f"{guard.detector_name} needs gradients or other code that an ONNX graph cannot hold. Any native detector "
            "would work, such as auto or msp; odin only with epsilon=0. Try: oodlab evaluate run=RUN 'detectors=[auto]'"
        )
    with create_new_file(output_path) as partial_path, TemporaryDirectory(dir=output_path.parent) as directory:
        graph_path = Path(directory, output_path.name)  # the graph refers to its weights file by this name
        log.info("Tracing the guard.")
        program, images = _build_program(guard), _create_noise_images(max(preprocessing.size))
        if input_name == "image":
            resize_model = build_resize_model(preprocessing)
            pixels = _verify_resizing(preprocessing, resize_model, images)
            inputs = images
            _prepend_graph(program.model.graph, resize_model.graph)
        else:
            pixels = _resize_images(preprocessing, images)
            inputs = [pixels]
        program.model.graph.inputs[0].doc_string = INPUT_DESCRIPTIONS[input_name]
        program.model.metadata_props.update(_build_metadata(guard, input_name))
        program.save(graph_path, external_data=False)
        log.info("Verifying the graph in ONNX Runtime.")
        _verify_scores(guard, _open_session(graph_path), [{input_name: array} for array in inputs], pixels)
        graph_path.replace(partial_path)
        for weights_path in list(Path(directory).iterdir()):
            with create_new_file(output_path.with_name(weights_path.name)) as partial_weights_path:
                weights_path.replace(partial_weights_path)
            log.warning(f"The weights exceed one ONNX file. Keep {weights_path.name} next to {output_path}.")


def _build_program(guard: Guard) -> torch.onnx.ONNXProgram:
    graph = GuardGraph(guard).cpu().eval()
    output_names = OUTPUT_NAMES + ["likely_wrong"] * (guard.calibration.confidence_threshold is not None)
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            example, dynamic_shapes = (graph.classifier.create_example_pixels(),), ({0: torch.export.Dim("images")},)
            program = torch.onnx.export(
                graph,
                example,
                input_names=["pixels"],
                output_names=output_names,
                dynamic_shapes=dynamic_shapes,
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise OodlabError(
            f"The network cannot be written as ONNX: {summarize_error(error.__cause__ or error)}"
        ) from error
    assert program is not None
    return program


def _prepend_graph(graph: ir.Graph, prefix: ir.Graph) -> None:
    """Feed the input of `graph` from the output of `prefix`, whose input it takes. `prefix` is emptied."""
    image, pixels, nodes = prefix.inputs.pop(), prefix.outputs.pop(), list(prefix)
    prefix.remove(nodes)
    graph.insert_before(graph[0], nodes)
    for name in list(prefix.initializers):
        graph.register_initializer(prefix.initializers.pop(name))
    graph.inputs[0].replace_all_uses_with(pixels)
    graph.inputs[0] = image
    for output in graph.outputs:
        output.shape = ir.Shape([1])


def _build_metadata(guard: Guard, input_name: str) -> dict[str, str]:
    """The graph normalizes its input itself, so `mean` and `std` are the identity for a client that applies them."""
    preprocessing = guard.classifier.preprocessing
    client_steps = {key: value for key, value in asdict(preprocessing).items() if key != "bgr"} | {
        "mean": [0.0] * preprocessing.channels,
        "std": [1.0] * preprocessing.channels,
        "padding_color": preprocessing.padding_color,
    }
    min_side = preprocessing.min_decoded_side
    metadata = {
        "input": INPUT_DESCRIPTIONS[input_name],
        "classes": guard.classifier.classes,
        "decoding": {"jpeg_draft_side": min_side and 2 * min_side, "apply_icc": not preprocessing.legacy_decoding},
    } | ({"preprocessing": client_steps} if input_name == "pixels" else {})
    return {name: json.dumps(value) for name, value in metadata.items()}


def _open_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def _create_noise_images(side: int) -> list[np.ndarray]:
    """Return uint8 RGB images of several resolutions and aspect ratios, some larger and some smaller than `side`."""
    generator, images = np.random.default_rng(0), []
    for noise_side, aspect_ratio in VERIFICATION_ASPECT_RATIOS.items():
        noise = Image.fromarray(generator.integers(0, 256, (noise_side, noise_side, 3), np.uint8))
        images.append(np.asarray(noise.resize((math.ceil(1.3 * side * aspect_ratio), math.ceil(1.3 * side)))))
    return images


def _resize_images(preprocessing: Preprocessing, images: list[np.ndarray]) -> np.ndarray:
    return convert_to_pixels(np.stack([preprocessing.resize_image(image) for image in images])).numpy()


def _verify_resizing(preprocessing: Preprocessing, resize_model: ir.Model, images: list[np.ndarray]) -> np.ndarray:
    """Return the pixels that `resize_model` gives for `images`, or raise if they differ from `preprocessing`'s."""
    session = _open_session(ir.to_proto(resize_model).SerializeToString())
    pixels = np.concatenate([session.run(None, {"image": image})[0] for image in images])
    if not np.allclose(pixels, _resize_images(preprocessing, images), 0, MAX_RESIZE_ERROR):
        raise OodlabError("In ONNX Runtime the graph resizes differently from the guard, so no file was written.")
    return pixels


def _verify_scores(
    guard: Guard, session: onnxruntime.InferenceSession, feeds: list[dict[str, np.ndarray]], pixels: np.ndarray
) -> None:
    """Compare `session` on `feeds` with `guard` on `pixels`, within 1e-3 of the scores' range."""
    reference = guard.scorer(torch.from_numpy(pixels))
    expected = guard.compute_scores(reference.by_detector)
    confidence, score = np.hstack([session.run(["confidence", "score"], feed) for feed in feeds])
    tolerance = 1e-3 * np.ptp([*guard.calibration.scores, *expected]) + 1e-9
    if not (np.allclose(score, expected, 0, tolerance) and np.allclose(confidence, reference.confidence, 0, 1e-3)):
        raise OodlabError("In ONNX Runtime the graph's scores differ from the guard's, so no file was written.")
