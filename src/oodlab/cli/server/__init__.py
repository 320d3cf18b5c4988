"""The HTTP server of `oodlab serve`."""
