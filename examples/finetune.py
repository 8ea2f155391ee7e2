"""Fine-tune VGG16, ResNet50 or a KerasHub preset on your images, as Li and Maki do.

    python examples/finetune.py photos/ --recipe
    python examples/finetune.py photos/ --contraction
    python examples/finetune.py photos/ --network vgg16 --dropout --contraction 0.1
    python examples/finetune.py oxford_flowers102 --last-stage --cache runs/cache --epochs 10

Their protocol pads the images, trains the head alone, and then fine-tunes slowly for hundreds of
epochs, with no regularizer but those that you name. One with no value takes the strength of their
Table 4. For a good classifier in minutes, run `python -m keras_fc finetune photos/` instead.

In a program of your own, the second command and the use of its result are:

    from keras_fc import vision

    vision.finetune("photos", "run", paper=True, contraction=True)
    for found in vision.predict("run", "new_photos"):
        print(found.path, found.class_name, found.probability)
"""

import sys
from typing import Any

from keras_fc.vision import commands


def main(argv: list[str]) -> dict[str, Any]:
    # `--paper` changes only the defaults, so every other option still applies.
    return commands.run(["finetune", "--paper", *argv])


if __name__ == "__main__":
    main(sys.argv[1:])
