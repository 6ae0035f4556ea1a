"""The number types that a setting means on a device."""

import torch


def weight_type(setting: str) -> torch.dtype:
    return torch.float64 if setting == "float64" else torch.float32


class Precision:
    """Weights are float32 (or float64). The half types apply to the training pass alone, through autocast."""

    def __init__(self, setting: str, device: torch.device) -> None:
        if setting == "auto" and device.type == "cuda":
            setting = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        self.dtype = weight_type(setting)
        self._half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(setting)
        self._device = device
        # Losses are sums, which already multiplies their gradients by thousands.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1.0, enabled=setting == "fp16")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, dtype=self._half, enabled=self._half is not None)
