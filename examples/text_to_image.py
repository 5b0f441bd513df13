"""Makes an image with a diffusers pipeline that opbuild has sped up.

python examples/text_to_image.py stable-diffusion-v1-5/stable-diffusion-v1-5 "a red fox"
"""

import argparse
import time

import torch
from diffusers import AutoPipelineForText2Image

import opbuild


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--output", default="image.png")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    device = opbuild.get_accelerator().device_name()
    dtype = torch.float32 if device == "cpu" else torch.float16
    pipe = AutoPipelineForText2Image.from_pretrained(options.model, torch_dtype=dtype).to(device)
    opbuild.optimize(pipe)

    start = time.perf_counter()
    generator = torch.Generator().manual_seed(options.seed)
    image = pipe(options.prompt, num_inference_steps=options.steps, generator=generator).images[0]
    image.save(options.output)
    print(opbuild.optimization_report(pipe))
    print(f"Wrote {options.output} in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
