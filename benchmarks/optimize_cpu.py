"""Times opbuild.optimize beside the stock models on the CPU, in fp32. The weights are random.

python benchmarks/optimize_cpu.py --size 32
"""

import argparse
import copy
from functools import partial

import torch

import opbuild

if __package__:
    from .architectures import build, example_inputs, run
    from .timing import take_turns
else:
    from architectures import build, example_inputs, run
    from timing import take_turns

REPEATS = {"clip": 15, "vae": 3, "sd15_unet": 3}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=32, help="the latents' side")
    size = parser.parse_args().size
    opbuild.set_accelerator("cpu")
    print(f"{torch.get_num_threads()} threads, {8 * size} px, torch {torch.__version__}")
    print(f"{'':12}{'stock ms':>10}{'opbuild ms':>12}{'speed-up':>10}")
    for name, repeats in REPEATS.items():
        stock = build(name, "cpu", torch.float32)
        models = stock, opbuild.optimize(copy.deepcopy(stock))
        inputs = example_inputs(name, "cpu", torch.float32, size)
        calls = [partial(run, name, model, inputs) for model in models]
        before, after = (1e3 * min(times) for times in take_turns(calls, repeats))
        print(f"{name:12}{before:10.0f}{after:12.0f}{before / after:9.2f}x", flush=True)


if __name__ == "__main__":
    main()
