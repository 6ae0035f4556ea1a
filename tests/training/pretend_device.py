"""A device that isn't there. Its tensors are CPU tensors in a wrapper, with a GPU's rules for mixing and waiting."""

import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("cpu", 1)
# The size or the value of what these return depends on the data, so the host has to wait for it.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount", "_linalg_check_errors"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnDevice(torch.Tensor):
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.inner = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        raise RuntimeError("This tensor has outlived its PretendDevice.")


class PretendDevice(TorchDispatchMode):
    """`waits` says where the host would have waited for the device."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __enter__(self):
        torch.__future__.set_overwrite_module_params_on_conversion(True)  # Or `to` would keep the plain parameters.
        return super().__enter__()

    def __exit__(self, *error):
        torch.__future__.set_overwrite_module_params_on_conversion(False)
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, options = operation.overloadpacket.__name__, dict(options or {})
        tensors = [one for one in tree_leaves((arguments, options)) if isinstance(one, torch.Tensor)]
        marked = [one for one in tensors if isinstance(one, OnDevice)]
        if options.get("device") is not None:
            on_device, options["device"] = options["device"] == DEVICE, torch.device("cpu")
        else:
            on_device = isinstance(arguments[0], OnDevice) if name == "copy_" else bool(marked)
        # As on a GPU, a scalar on the CPU may join in.
        mixed = marked and any(one.ndim and not isinstance(one, OnDevice) for one in tensors)
        if name in ("_to_copy", "copy_"):
            crossing = on_device != isinstance(tensors[-1], OnDevice)
            waits = crossing and not options.get("non_blocking", arguments[2:] == (True,))
        elif name in INDEXING and isinstance(arguments[0], OnDevice):
            waits = mixed or any(one is not None and one.dtype == torch.bool for one in arguments[1])
        elif mixed:
            raise RuntimeError(f"{name} was given tensors on two devices.")
        else:
            waits = marked and name in WAITING
        if waits:
            ours = [frame for frame in traceback.extract_stack() if "raytrain_neuro" in frame.filename]
            self.waits.append(f"{name} at {ours[-1].filename}:{ours[-1].lineno}" if ours else name)
        arguments, options = tree_map_only(OnDevice, lambda one: one.inner, (arguments, options))
        result = operation(*arguments, **options)
        if not on_device:
            return result
        given = {id(one.inner): one for one in marked}
        return tree_map_only(torch.Tensor, lambda one: given[id(one)] if id(one) in given else OnDevice(one), result)
