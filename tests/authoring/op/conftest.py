import pytest
import torch


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Gives a function as it is, or traced whole with its backward."""
    torch.compiler.reset()
    torch.manual_seed(0)
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")
