"""`linearize(model)`: our attentions inside other libraries' models."""
