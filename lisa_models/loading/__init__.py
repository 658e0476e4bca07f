"""From any name to a model, for every command and for `mm/`."""
