"""Which number types a device multiplies fast."""

import torch


def has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith(
        "AVX"
    ):
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def pick_dtype(wanted: str, stored: str, device: torch.device) -> torch.dtype:
    """auto is the checkpoint's type, widened to float32 on a CPU that has no fast products for it."""
    if wanted != "auto":
        return getattr(torch, wanted)
    if stored == "bfloat16" and (device.type == "cuda" or has_onednn(torch.bfloat16)):
        return torch.bfloat16
    return torch.float16 if stored == "float16" and device.type == "cuda" else torch.float32
