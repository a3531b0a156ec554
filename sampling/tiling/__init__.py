"""Tiled sampling of an image of any size, with a separate sampler run for each tile."""
