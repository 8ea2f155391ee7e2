"""The error that the commands report in one line."""


class DataError(ValueError):
    """The images, the network or the output folder can't be used as they are."""
