UNAVAILABLE: str | None = "the kernel was not built"


def describe() -> str:
    return ""
