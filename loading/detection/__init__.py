"""Detect what a checkpoint or LoRA is, from its tensors, metadata and name."""
