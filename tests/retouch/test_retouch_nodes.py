"""Crop and Blend as nodes, where ComfyUI runs the model once for each crop."""

import numpy as np
from PIL import Image


def test_mask_components_are_sampled_separately_and_blended_into_one_image(server):
    graph, spots = server.create_graph(), np.zeros((400, 600), bool)
    spots[20:50, 20:50] = spots[340:370, 540:570] = True
    photo = server.add_image(graph, Image.new("RGB", (600, 400), "teal"))
    crops, masks, region = graph.PlumblineCrop(
        image=photo, mask=server.add_mask(graph, Image.fromarray(spots)), megapixels=0.01
    )
    model, clip, vae = server.add_loader(graph, "qwen-image-2.1")
    inputs = {"images.image1": crops, "output_size": "same_as_image"}
    positive, negative, latent, *_ = graph.PlumblineEncode(model=model, clip=clip, vae=vae, mask=masks, **inputs)
    samples = graph.PlumblineSampler(model=model, positive=positive, negative=negative, latent=latent, steps=1)
    edits = graph.PlumblineDecode(samples=samples, vae=vae)
    blended, *_ = graph.PlumblineBlend(original=photo, edited=edits, region=region, mask=masks)
    photo, blended = graph.run_and_capture(photo, blended)
    changed = (blended[..., :3] != photo).any(-1)[0].numpy()
    assert changed[spots].mean() > 0.9 and not changed[~spots].any()
    assert "Crop 2: take is part" in graph.get_messages("PlumblineBlend")
