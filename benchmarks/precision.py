"""What narrower matrix products would do to measured KL, emulated on the CPU by rounding their factors.

python -m benchmarks.precision MODEL TEXT [--windows N]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantfleet_kernels.decode import decode
from quantfleet_kernels.encode import encode
from quantfleet_kernels.formats import FORMATS

WIDTH = 512
Rounding = Callable[[Tensor], Tensor]


def _cut_to_tf32(values: Tensor) -> Tensor:
    """Dropping the last 13 bits is the worse of the two ways in which kernels make TF32."""
    return (values.view(torch.int32) & -(2**13)).view(torch.float32)


def _to_bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


# What happens to a linear layer's factors, and to its result.
ARITHMETICS: dict[str, tuple[Rounding, Rounding]] = {
    "float32": (Tensor.detach, Tensor.detach),
    "TF32": (_cut_to_tf32, Tensor.detach),
    "bfloat16": (_to_bfloat16, _to_bfloat16),
}


class _Rounded(TorchFunctionMode):
    def __init__(self, factor: Rounding, result: Rounding) -> None:
        super().__init__()
        self._factor, self._result = factor, result

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is nn.functional.linear:
            return self._result(function(*map(self._factor, arguments[:2]), *arguments[2:]))
        return function(*arguments, **named or {})


def _log_probabilities(model: Any, windows: Tensor, arithmetic: str) -> Tensor:
    """At the scored positions. The head is in float32, as it is in evaluation."""
    with _Rounded(*ARITHMETICS[arithmetic]):
        hidden = [model.base_model(window[None]).last_hidden_state[0, WIDTH // 2 :] for window in windows]
    return model.get_output_embeddings()(torch.cat(hidden)).double().log_softmax(-1)


def _kl(reference: Tensor, candidate: Tensor) -> float:
    return float((reference.exp() * (reference - candidate)).sum(-1).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=2)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text()[: 16 * WIDTH * options.windows]).input_ids
    windows = torch.tensor(tokens[: WIDTH * options.windows]).view(-1, WIDTH)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    layers = {each: each.weight.numpy() for each in model.base_model.modules() if isinstance(each, nn.Linear)}
    source = {each: _log_probabilities(model, windows, each) for each in ARITHMETICS}
    print("KL of", *ARITHMETICS, sep="\t")
    print("source", *(f"{_kl(source['float32'], each):.3e}" for each in source.values()), sep="\t")
    for fmt in (FORMATS["Q8_0"], FORMATS["Q4_0"]):
        for layer, weight in layers.items():
            layer.weight.data = decode(fmt, encode(weight, fmt), weight.shape[1], torch.device("cpu"))
        found = (_kl(source[each], _log_probabilities(model, windows, each)) for each in ARITHMETICS)
        print(fmt.name, *(f"{kl:.3e}" for kl in found), sep="\t", flush=True)


if __name__ == "__main__":
    main()
