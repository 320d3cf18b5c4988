"""The detector for frozen backbones. Shapes: R references, E embeddings, K score components, H heads."""
