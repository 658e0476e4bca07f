"""`lisa tables`: from the run folders of timm, mmseg and mmdet to the rows of the paper's tables."""
