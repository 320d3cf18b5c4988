"""Image classifiers of the `transformers` library, an optional dependency that is imported on first use."""
