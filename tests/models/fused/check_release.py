"""Checks the installed diffusers and transformers, and adds their digests to `fused/checked.py`.

    python -m tests.models.fused.check_release

Read the libraries' changes first: the trials see only the branches that the sample models take.
"""

import textwrap
from pathlib import Path
from unittest import mock

import torch
from transformers import activations

from opbuild.models.fused import checked, fuse, layers, library_code
from tests.models.families import wan_vaes
from tests.models.families.dit.models import SAMPLES
from tests.models.families.test_results import MODELS, error, noise


def check_activations():
    x = 5 * noise(99)
    for layer, expected in [
        (activations.SiLUActivation(), x * x.sigmoid()),
        (activations.GELUActivation(), torch.nn.functional.gelu(x)),
        (activations.QuickGELUActivation(), x * (1.702 * x).sigmoid()),
    ]:
        assert error(layer(x), expected) < 1e-6
        library_code.code_of(type(layer))


def check_video_vaes():
    """Their blocks have no restatement to put on trial, so only their results are compared."""
    for name in wan_vaes.NAMES:
        expected = wan_vaes.round_trip(vae := wan_vaes.make(name), frames=13, height=16, width=16)
        fusion = fuse(vae)
        results = wan_vaes.round_trip(vae, frames=13, height=16, width=16)
        assert max(map(error, results, expected)) < 2e-5, name
        assert fusion.left == {}, (name, fusion.left)


@torch.no_grad()
def check():
    """Run every sample model as if checked, and then on trial. Return the code that they met."""
    everything = mock.MagicMock(**{"__contains__.return_value": True})
    for digests in (everything, ()):
        library_code._codes.clear()
        with (
            mock.patch.object(library_code, "_CHECKED", digests),
            mock.patch.object(layers, "fuses_gemms", lambda x: True),
        ):
            for name, (make, call) in (MODELS | SAMPLES).items():
                expected = call(model := make())
                fusion = fuse(model)
                assert error(call(model), expected) < 2e-5, name
                # The sinusoids are one kernel, with no restatement to put on trial.
                # Wan embeds an image with an exact GELU.
                spared = ("time_proj", "image_embedder.ff")
                left = {path: why for path, why in fusion.left.items() if not path.endswith(spared)}
                assert left == {}, (name, left)
    check_activations()
    with mock.patch.object(library_code, "_CHECKED", everything):
        check_video_vaes()
    return [(cls.__name__, code) for (cls, _), code in library_code._codes.items()]


def main():
    table = {name: digests.split() for name, digests in checked.CHECKED.items()}
    for name, code in check():
        assert not code.replaced, code.replaced
        if code._library != "torch" and code.digest not in table.setdefault(name, []):
            table[name].append(code.digest)
            print("Added", name)
    rows = [
        f'    "{name}": {" ".join(f"{line!r}" for line in lines)},\n'.replace("'", '"')
        for name, digests in sorted(table.items())
        for lines in [textwrap.wrap(" ".join(digests), 65, drop_whitespace=False)]
    ]
    path = Path(checked.__file__)
    head = path.read_text().partition("CHECKED")[0]
    path.write_text(f"{head}CHECKED = {{\n{''.join(rows)}}}\n")
    print("Now run `ruff format`.")


if __name__ == "__main__":
    main()
