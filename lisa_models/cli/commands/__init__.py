"""One module per `lisa` subcommand. Each defines `command`: a function, or a `typer.Typer` group."""
