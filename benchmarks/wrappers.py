"""Times the graphed wrappers against the eager models, and watches memory over many shapes.

python benchmarks/wrappers.py
"""

import argparse
import copy
import random
from functools import partial

import torch

import opbuild
from opbuild.models import GraphedClipEncoder, GraphedUNet, GraphedVAE

if __package__:
    from .architectures import TITLES, build, example_inputs, run
    from .timing import median_seconds
else:
    from architectures import TITLES, build, example_inputs, run
    from timing import median_seconds

WRAPPERS = {"clip": GraphedClipEncoder, "sd15_unet": GraphedUNet, "vae": GraphedVAE}
MIB = 1 << 20


def relative_error(result, reference):
    return ((result.double() - reference.double()).norm() / reference.double().norm()).item()


@torch.no_grad()
def speed(name, device, dtype, tiny):
    """Return the eager and the wrapped time, and the relative difference of their results."""
    stock = build(name, device, dtype, tiny)
    wrapped = WRAPPERS[name](copy.deepcopy(stock))
    inputs = example_inputs(name, device, dtype, tiny=tiny)
    for _ in range(4):
        expected, got = run(name, stock, inputs), run(name, wrapped, inputs)
    calls = [partial(run, name, model, inputs) for model in (stock, wrapped)]
    times = [1e3 * median_seconds(call, seconds=0.4) for call in calls]
    return *times, relative_error(got, expected)


@torch.no_grad()
def memory(device, dtype, tiny, passes=3):
    """Yield the reserved MiB, least and most, and the captures of each 200 calls over 50 shapes."""
    accelerator = opbuild.get_accelerator()
    unet = GraphedUNet(build("sd15_unet", device, dtype, tiny))
    unit = 1 if tiny else 8
    sizes = [(unit * height, unit * width) for height in range(3, 13) for width in range(6, 11)]
    for index in range(passes):
        captures, reserved = unet.graph_stats["forward"].captures, []
        for size in sizes:
            inputs = example_inputs("sd15_unet", device, dtype, size)
            for _ in range(4):
                run("sd15_unet", unet, inputs)
                reserved.append(accelerator.memory_reserved() / MIB)
        yield min(reserved), max(reserved), unet.graph_stats["forward"].captures - captures
        random.Random(index).shuffle(sizes)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script out")
    parser.add_argument("--only", choices=["speed", "memory"])
    options = parser.parse_args(arguments)
    device = opbuild.get_accelerator().device_name()
    dtype = torch.float32 if device == "cpu" else torch.float16
    print(f"{device}, {dtype}, torch {torch.__version__}, random weights")
    if options.only != "memory":
        torch.backends.cudnn.benchmark = True
        print(f"{'':22}{'eager ms':>10}{'wrapped ms':>12}{'speed-up':>10}{'difference':>12}")
        for name in WRAPPERS:
            eager, ours, error = speed(name, device, dtype, options.tiny)
            row = f"{TITLES[name]:22}{eager:10.2f}{ours:12.2f}{eager / ours:9.2f}x{error:12.1e}"
            print(row, flush=True)
    if options.only != "speed":
        torch.backends.cudnn.benchmark = False
        opbuild.get_accelerator().empty_cache()
        print("\nSD 1.5 UNet, 50 shapes called 4 times each: rising, then shuffled")
        for index, (least, most, captures) in enumerate(memory(device, dtype, options.tiny)):
            calls = f"calls {200 * index + 1}-{200 * index + 200}"
            print(
                f"{calls:16}{least:8.0f} to{most:6.0f} MiB reserved,{captures:4} captures",
                flush=True,
            )


if __name__ == "__main__":
    main()
