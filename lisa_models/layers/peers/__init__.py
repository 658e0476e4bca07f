"""Recent linear attentions for vision, one in each file, to compare with."""
