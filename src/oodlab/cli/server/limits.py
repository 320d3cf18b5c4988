"""The server's limits. The parser imports them, so this module imports no library."""

from dataclasses import dataclass

from oodlab.errors import require_number

BUFFERED_BODY_COUNT = 8


@dataclass(frozen=True)
class ServerLimits:
    """Each field is the `oodlab serve` option of the same name. `upload_timeout` is in seconds."""

    max_body_mb: float = 64
    max_megapixels: float = 64
    max_queue: int = 128
    upload_timeout: float = 30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_number(f"--{name.replace('_', '-')}", value, 0, strictly=True)

    @property
    def max_body_bytes(self) -> int:
        return round(self.max_body_mb * 1e6)

    def compute_buffer_capacity(self, body_bytes: int) -> int:
        """Return the limit on all buffered bodies. Small ones get a reserve, which stalled large ones cannot fill."""
        is_small = body_bytes <= self.max_body_bytes / BUFFERED_BODY_COUNT
        return self.max_body_bytes * (BUFFERED_BODY_COUNT if is_small else BUFFERED_BODY_COUNT - 2)
