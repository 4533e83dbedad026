"""To be written."""


def average() -> None:
    raise NotImplementedError
