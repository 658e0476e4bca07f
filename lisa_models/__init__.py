"""Linear Stochastic Attention for vision. Importing the package registers its timm models."""
