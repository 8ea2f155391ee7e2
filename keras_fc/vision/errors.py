"""The error that the commands report in one line."""

from collections.abc import Iterator


class DataError(ValueError):
    """The images, the network or the output folder can't be used as they are."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error, and those that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
