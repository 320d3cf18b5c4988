"""An accelerator that computes on the CPU, and rejects what CUDA and MPS reject: mixed devices, NumPy, and float64.

Registering it changes torch for the whole process, so test_devices.py imports it only in a subprocess.
"""

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from oodlab.runs import hardware


class MockBackend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16]


_setup_privateuseone_for_python_backend("mock", MockBackend())
DEVICE, aten = torch.device("mock", 0), torch.ops.aten
INDEXING_OPERATORS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # indices may be on the CPU


class Settings:
    has_float64 = True
    synchronization_count = 0  # operators whose result the CPU waits for


class MockTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64 and not Settings.has_float64:
            raise TypeError("Cannot convert a tensor to float64: the device does not support it.")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_operator(operator, *args, **kwargs or {})

    def __getitem__(self, index):
        return super().__getitem__(torch.tensor(index) if isinstance(index, list) else index)

    def __repr__(self):
        return f"MockTensor({self.values_})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()


def run_operator(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
    checked = tensors[:1] if operator.overloadpacket in INDEXING_OPERATORS else tensors
    if operator is not aten.copy_.default and any(tensor.is_cpu and tensor.ndim for tensor in checked):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device, but found mock and cpu.")
    output_device = kwargs.get("device") or (args[0].device if operator is aten.copy_.default else DEVICE)
    if output_device.type == "cpu" or operator in (aten._local_scalar_dense.default, aten.nonzero.default):
        Settings.synchronization_count += 1
    kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
    cpu_args, cpu_kwargs = tree_map_only(MockTensor, lambda tensor: tensor.values_, (args, kwargs))
    result = operator(*cpu_args, **cpu_kwargs)
    inputs = {id(tensor.values_): tensor for tensor in tensors if isinstance(tensor, MockTensor)}

    def wrap_tensor(values):
        if id(values) in inputs and operator._schema.is_mutable:
            return inputs[id(values)]
        return values if output_device.type == "cpu" else MockTensor(values)

    return tree_map_only(torch.Tensor, wrap_tensor, result)


_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(run_operator, "PrivateUse1")


def _create_on_cpu(factory):
    """torch's constructors from Python data disable the dispatch that `MockTensor` depends on."""

    def create_tensor(*args, device=None, **kwargs):
        return factory(*args, **kwargs).to(device)

    return create_tensor


torch.tensor, torch.as_tensor = _create_on_cpu(torch.tensor), _create_on_cpu(torch.as_tensor)


class MockAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class MockHardware(hardware.Hardware):
    def get_trainer_arguments(self):
        return super().get_trainer_arguments() | {"strategy": SingleDeviceStrategy(DEVICE)}


def resolve_hardware(trainer_config):
    if trainer_config["accelerator"] == "cpu":
        return hardware.resolve_hardware(trainer_config)
    return MockHardware(MockAccelerator(), 1, [DEVICE], 1, False)
