import pytest

from cake_runtime.model.cuda.kernels import lora
from cake_runtime.model.cuda.selftest import lora_probe
from cake_runtime.model.cuda.selftest.failures import kernel_failure
from cake_runtime.model.lora import add_lora


def compare_lora(columns, device, dtype, **options):
    found, wanted, base = (
        lora_probe.outputs(add, columns, device, dtype, **options)
        for add in (lora.add_lora, add_lora, lambda *_: None)
    )
    assert kernel_failure("LoRA", found, wanted, dtype) is None
    unchanged = (found == base).all(1).tolist()
    assert unchanged == [not number for number in options.get("adapters", lora_probe.ADAPTERS)]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (72, {}),
        (2100, {"rank": 8, "bounds": (0, 130), "adapters": [1]}),
        (64, {"rank": 32, "bounds": (0, 128, 256), "adapters": [0] * 16 + [3, 1, 2]}),
    ],
)
def test_each_row_gets_its_own_adapter_or_none(columns, options, device, dtype):
    compare_lora(columns, device, dtype, **options)
