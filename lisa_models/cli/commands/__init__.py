"""One module per `lisa` subcommand. Each defines `command`: a function, or a `typer.Typer` group.

Help imports them all, so whatever loads torch, timm, NumPy or Pillow is imported inside the functions.
"""
