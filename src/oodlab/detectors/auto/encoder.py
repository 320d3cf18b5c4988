import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oodlab.data.preprocessing import Preprocessing
from oodlab.detectors.auto.score_components import MahalanobisScore, NeighborScore, ScoreComponents
from oodlab.detectors.base import Evidence
from oodlab.detectors.fitted import FittedState
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.models.library_models import load_timm_model


class EncoderScores(FittedState):
    """Score components from an auxiliary pretrained encoder, each (N,).

    They are the embedding's Mahalanobis score, its cosine similarity to the nearest training image, and its cosine
    similarity to the class means, weighted by the classifier's softmax.

    Args:
        name: A timm model name.
        size: The encoder's input side, to which the classifier's pixels are resized.
        pixels_size: The height and width of the classifier's pixels.
    """

    class_directions: Tensor

    def __init__(self, name: str, size: int, pixels_size: tuple[int, int]) -> None:
        super().__init__()
        if ":" in name:  # the name may come from a file, and must not make timm download anything
            raise OodlabError(f"auto's encoder must be a built-in timm model name with no ':', got '{name}'.")
        self.name, self.size, self.key, self.is_downloaded = name, size, f"{name} at {size}", False
        backbone, architecture, input_settings, _ = load_timm_model(name, False, 0, size, {})
        network = nn.Sequential(nn.Upsample(size, mode="bicubic"), backbone).eval()
        output_names = [str(index) for index in range(network(torch.zeros(1, 3, 8, 8)).shape[1])]
        preprocessing = Preprocessing.from_values(pixels_size, input_settings["mean"], input_settings["std"])
        self.encoder = Classifier(network, preprocessing, output_names, architecture, head_name="1", features_name="1")
        self.mahalanobis, self.neighbors = MahalanobisScore(ridge=1), NeighborScore()

    def download_weights(self) -> None:
        if not self.is_downloaded:
            self.encoder.head.load_state_dict(load_timm_model(self.name, True, 0, self.size, {}).network.state_dict())
            self.is_downloaded = True

    def fit(self, embeddings: Tensor, labels: Tensor, class_count: int) -> None:
        directions = F.normalize(embeddings, dim=1)
        self.mahalanobis.fit(directions, labels)
        self.neighbors.fit(directions, labels, max_neighbor_count=1)
        self.class_directions = torch.zeros(class_count, directions.shape[1])
        self.class_directions[labels.unique()] = F.normalize(self.mahalanobis.classes.centers, dim=1).float()

    def forward(self, evidence: Evidence) -> ScoreComponents:
        directions = F.normalize(evidence[self.key], dim=1)
        cosine_similarity = self.mahalanobis.compute_directions(directions) @ self.class_directions.T
        return {
            "encoder_mahalanobis": self.mahalanobis(directions),
            "encoder_neighbor": self.neighbors(directions),
            "encoder_agreement": (cosine_similarity * evidence.logits.softmax(1)).sum(1),
        }
