"""Clean accuracy of stored weights on the whole test set.

python -m benchmarks.accuracy --model lenet5 --model alexnet
"""

import argparse

import torch

from benchmarks.common import SOURCE_HELP, store, subject


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", required=True, help=SOURCE_HELP)
    for source in parser.parse_args().model:
        case = subject(source, 10**9)
        parts = torch.arange(len(case.data)).split(100)
        answers = torch.cat([case.model(case.data.images(part)).argmax(1) for part in parts])
        accuracy = round(float((answers == case.data.labels).float().mean()), 4)
        store("accuracy", case.name, accuracy)
        print(f"{case.name}: {accuracy:.2%} of {len(case.data):,} images")


if __name__ == "__main__":
    main()
