"""Pretrained weights from Hugging Face."""

from pathlib import Path

from tokenrt.errors import TokenrtError


def download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's client, its HTTP library and the OS all raise here
        raise TokenrtError(
            f"Cannot download {repository} from huggingface.co ({type(error).__name__}). "
            "Connect, or give WEIGHTS=file."
        ) from error


def resnet_weights(depth: int) -> Path:
    return download(f"timm/resnet{depth}.a1_in1k")


def deit_weights(width: int) -> Path:
    name = {192: "tiny", 384: "small", 768: "base"}[width]
    return download(f"timm/deit_{name}_patch16_224.fb_in1k")
