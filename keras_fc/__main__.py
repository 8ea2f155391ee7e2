"""The command line: `python -m keras_fc`, also installed as `keras-fc`."""

import sys


def main() -> None:
    try:
        from keras_fc.vision import commands
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. The commands need keras_fc's `vision` extra.")
    commands.run()


if __name__ == "__main__":
    main()
