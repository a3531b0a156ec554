"""LoRA file formats, key mapping, and adapters that run unmerged."""
