"""CLIP as a zero-shot classifier, which robfast evaluates like any other.

    name = "openai/clip-vit-base-patch32"
    processor = CLIPProcessor.from_pretrained(name)
    texts = ["a photo of a cat", "a photo of a dog"]
    prompts = processor(text=texts, return_tensors="pt", padding=True)
    model = ZeroShot(CLIPModel.from_pretrained(name), prompts)

    scale = processor.image_processor  # the images are 224 x 224, with pixels in [0, 1]
    robfast.evaluate(model, images, labels, 1 / 255, mean=scale.image_mean, std=scale.image_std)

It is tested against CLIP's own logits, with random weights. The published ones have not been run.
"""

import torch
from torch import nn
from torch.nn.functional import normalize


class ZeroShot(nn.Module):
    def __init__(self, clip, prompts):
        super().__init__()
        self.encoder = clip.vision_model
        self.project = clip.visual_projection
        with torch.no_grad():
            texts = clip.text_projection(clip.text_model(**prompts).pooler_output)
            self.register_buffer("classes", clip.logit_scale.exp() * normalize(texts))

    def forward(self, images):
        return normalize(self.project(self.encoder(images).pooler_output)) @ self.classes.T
