"""File formats and repositories: model folders, weight files, and what other libraries save."""
