"""Loading of pipeline directories, single files and LoRAs into ComfyUI's MODEL, CLIP and VAE."""
