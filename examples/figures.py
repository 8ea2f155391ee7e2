"""Train mnistNet four ways, and draw what the regularizers do to it.

python examples/figures.py                                 # 1,000 digits, no download
python examples/figures.py --npz mnist.npz --steps 20000   # Li and Maki's Figures 1 to 3
"""

import argparse
from pathlib import Path

import keras
import mnist

import keras_fc
from keras_fc import plots

EPOCHS = 10
MEASURED_DIGITS = 1000


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--npz", type=Path, help="read all of MNIST from this file")
    parser.add_argument("--steps", type=int, default=400, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="runs/figures", help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < EPOCHS or args.steps % EPOCHS:
        parser.error(f"--steps must be a multiple of {EPOCHS}. Received: {args.steps}")
    args.output.mkdir(parents=True, exist_ok=True)

    (x, y), test = mnist.all_digits(args.npz) if args.npz else mnist.few_digits()
    measured = x[:MEASURED_DIGITS], y[:MEASURED_DIGITS]
    strength = 1.0 if args.npz else 10.0
    variants = {
        "Plain": lambda net: net,
        "Contraction": lambda net: keras_fc.regularize(net, contraction=strength),
        "Contracted logits": lambda net: keras_fc.regularize(net, contraction=0.01, layer="fc4"),
        "Consistency": lambda net: keras_fc.regularize(net, consistency=0.05),
    }
    models, histories = {}, {}
    for name, regularized in variants.items():
        print(f"\n{name}")
        keras.utils.set_random_seed(0)
        model = models[name] = mnist.compiled(regularized(mnist.mnist_net()))
        histories[name] = model.fit(
            mnist.shuffled_batches((x, y), seed=0),
            steps_per_epoch=args.steps // EPOCHS,
            epochs=EPOCHS,
            shuffle=False,
            validation_data=test,
            validation_batch_size=mnist.BATCH_SIZE,
            callbacks=[
                keras_fc.Diagnostics(*measured),
                keras_fc.Diagnostics(*measured, layer="conv2", prefix="conv2_"),
            ],
        )

    compared = {name: models[name] for name in ("Plain", "Contraction")}
    figures = {
        "softmax": plots.mean_softmax(compared, test[0], test[1], classes=(5, 9)),
        "training": plots.training(histories),
        "sparsity": plots.sparsity(histories, prefixes=("conv2_", "")),
        "codes": plots.codes(models["Consistency"], *test),
    }
    for name, figure in figures.items():
        figure.savefig(args.output / f"{name}.png", dpi=100)
    print(f"\nSaved {len(figures)} figures in {args.output}")


if __name__ == "__main__":
    main()
