"""The devices and processes that the `trainer` config selects."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning.accelerators import AcceleratorRegistry
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from oodlab.errors import OodlabError, require_choice, summarize_error


class PrelaunchedDDPStrategy(DDPStrategy):
    """DDP for processes that already exist. Without a launcher, Lightning accepts it in notebooks too."""

    @property
    def launcher(self) -> None:
        return None


@dataclass(frozen=True)
class Hardware:
    """`devices` is the parsed `trainer.devices`, and `local_devices` has one device per process on this node."""

    accelerator: str
    devices: Any
    local_devices: list[torch.device]
    node_count: int
    find_unused_parameters: bool

    @property
    def world_size(self) -> int:
        return len(self.local_devices) * self.node_count

    def get_device(self) -> torch.device:
        return self.local_devices[self.create_environment().local_rank() if self.world_size > 1 else 0]

    def create_environment(self) -> ClusterEnvironment:
        """Lightning's own detection would treat any SLURM allocation as a multi-process job that it requeues."""
        if self.world_size > 1 and TorchElasticEnvironment.detect():
            return TorchElasticEnvironment()
        if self.world_size > 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            try:
                return SLURMEnvironment(auto_requeue=False)
            except RuntimeError as error:
                raise OodlabError(summarize_error(error)) from error
        return LightningEnvironment()

    def get_trainer_arguments(self) -> dict[str, Any]:
        strategy: Any = "auto"
        if self.world_size > 1:
            strategy = PrelaunchedDDPStrategy(find_unused_parameters=self.find_unused_parameters)
        return {
            "accelerator": self.accelerator,
            "devices": self.devices,
            "num_nodes": self.node_count,
            "strategy": strategy,
            "plugins": [self.create_environment()],
            "use_distributed_sampler": False,
        }


def resolve_hardware(trainer_config: dict[str, Any]) -> Hardware:
    strategy, name = str(trainer_config.get("strategy", "auto")), trainer_config.get("accelerator", "auto")
    if not strategy.startswith(("auto", "ddp")):
        raise OodlabError(f"trainer.strategy={strategy} is not supported: only ddp is.")
    require_choice("trainer.accelerator", name, ("auto", "gpu", "cpu", "cuda", "mps"))
    if name in ("auto", "gpu"):
        device = torch.accelerator.current_accelerator(check_available=True)
        name = device.type if device and device.type in ("cuda", "mps") else {"auto": "cpu", "gpu": "cuda"}[name]
    accelerator, devices = AcceleratorRegistry.get(name), trainer_config.get("devices", 1)
    if not accelerator.is_available():
        raise OodlabError(f"trainer.accelerator={trainer_config['accelerator']} is not available on this machine.")
    if devices == "auto":
        devices = 2 if name == "cpu" and strategy != "auto" else accelerator.auto_device_count()
    try:
        devices = accelerator.parse_devices(devices)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise OodlabError(f"Invalid trainer.devices: {summarize_error(error)}") from error
    local_devices = accelerator.get_parallel_devices(devices)
    return Hardware(name, devices, local_devices, trainer_config.get("num_nodes", 1), strategy.endswith("_true"))
