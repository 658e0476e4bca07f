"""Finding and reading pictures, for every command and for `mm/`."""
