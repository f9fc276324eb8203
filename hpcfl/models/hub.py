"""Models that are named `hf:NAME`: on Hugging Face, or in a folder that it would have."""

from pathlib import Path

PREFIX = "hf:"


def folder_of(name: str) -> Path:
    """The local files of `hf:NAME`: its config, weights and tokeniser."""
    import huggingface_hub

    name = name.removeprefix(PREFIX)
    if Path(name).is_dir():
        return Path(name)
    patterns = ["*.json", "*.txt", "*.model", "*.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
