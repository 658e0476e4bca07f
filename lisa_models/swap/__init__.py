"""`linearize(model)`: our attentions inside timm's and transformers' own models."""
