"""Keep the outcome of a finished `keras-fc finetune`, for the table of docs/finetuning.md.

python -m benchmarks.photo_results Flowers-102 run/
"""

import argparse
from pathlib import Path

from benchmarks import measurements
from benchmarks.markdown_tables import table
from keras_fc.vision.data.walking import SETTINGS_FILE
from keras_fc.vision.results.run_folder import RESULT_FILE, read_json


def finetune_table() -> str:
    rows = [
        [
            record["data"],
            f"`{record['network']}`",
            f"{record['head']['val_accuracy']:.2%}",
            f"{(record['head'] | record['finetuning'])['val_accuracy']:.2%}",
            str(record["finetuning"]["epoch"]),
            "{:.2%} ({:.2%} to {:.2%})".format(record["test_accuracy"], *record["test_interval"]),
            *(f"{part['seconds'] / 60:.1f}" for part in (record["head"], record)),
        ]
        for record in measurements.latest("finetune", "data", "network")
    ]
    header = [
        "First model, validation",
        "Final, validation",
        "Its epoch",
        "Test, with 95% interval",
    ]
    return table(["Data", "Network", *header, "First model, min", "All, min"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the data set's name")
    parser.add_argument("run", type=Path, help="the output folder")
    args = parser.parse_args()
    title = {"data": args.data, "network": read_json(args.run / SETTINGS_FILE)["network"]}
    measurements.append("finetune", title | read_json(args.run / RESULT_FILE))
