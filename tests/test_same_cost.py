"""The same work costs the same, whether an experiment, a model, a plugin or a trace asks."""
# ruff: noqa: F401, F811

import pytest
from helpers import point, predicted
from inference_helpers import deploy
from plugin_helpers import in_process, loaded, one, write
from trace_helpers import back_to_back, report_of, shapes

from perfcore import sources
from perfcore.costmodel.kernels import Gemm
from perfcore.costmodel.predict import predict
from perfcore.llm.inference.forward import decode, prefill
from perfcore.results.types import Point

pytestmark = pytest.mark.usefixtures("in_process")
gpus = pytest.mark.parametrize("gpu", ["h100-sxm", "a100-sxm-80gb"])


def tensors(*shapes):
    return f"[torch.randn(shape, dtype=dtype) for shape in {shapes}]"


@gpus
@pytest.mark.parametrize(
    ("inputs", "function", "experiment", "variant", "given"),
    [
        (
            tensors((1793, 768), (50257, 768)),
            "lambda x, w: F.linear(x, w)",
            "matmul",
            "torch",
            {"m": 1793, "n": 50257, "k": 768},
        ),
        (
            tensors((64, 512, 128), (64, 128, 512)),
            "lambda a, b: a @ b",
            "bmm",
            "torch",
            {"batch": 64, "m": 512, "n": 512, "k": 128, "layout": "nn"},
        ),
        (
            tensors((1024, 4096)),
            "lambda x: x.softmax(-1)",
            "fusion",
            "builtin",
            {"op": "softmax", "elements": 2**22},
        ),
    ],
)
def test_a_plugin_and_an_experiment(write, gpu, inputs, function, experiment, variant, given):
    loaded(write(one(inputs, function)))
    theirs = predicted(experiment, variant, gpu, **given)
    assert predicted("mine", "plain", gpu).predicted_s == pytest.approx(theirs.predicted_s)


@pytest.mark.parametrize(("gpu", "backend"), [("h100-sxm", "cudnn"), ("a100-sxm-80gb", "flash")])
def test_default_attention_is_the_backend_that_torch_picks(write, gpu, backend):
    heads = tensors(*[(4, 16, 4096, 128)] * 3)
    loaded(write(one(heads, "lambda *qkv: F.scaled_dot_product_attention(*qkv)")))
    theirs = predicted("attention", backend, gpu)
    assert predicted("mine", "plain", gpu).predicted_s == pytest.approx(
        theirs.predicted_s, rel=0.01
    )


@gpus
def test_a_trace_and_the_matmul_experiment(gpu):
    operands = shapes([1793, 768], [768, 4096], strides=[[768, 1], [1, 768]])
    (row,) = report_of(back_to_back(("aten::mm", operands, "gemm", 50)), gpu=gpu).roofline.rows
    theirs = predicted("matmul", "torch", gpu, m=1793, n=4096, k=768)
    assert row["predicted_s"] == pytest.approx(theirs.predicted_s)


@gpus
@pytest.mark.parametrize("forward", [prefill(1, 2048), decode(16, 2048)])
def test_a_language_models_layers_and_the_matmul_experiment(gpu, forward):
    source, llama = sources.predicted(gpu), deploy("llama-3.1-8b", gpu, calibrated=True)
    layers = [call for call in llama.time(forward).cost.kernels if isinstance(call.kernel, Gemm)]
    assert len(layers) >= 4
    for call in layers:
        burst = point("matmul", source.device, m=call.kernel.m, n=call.kernel.n, k=call.kernel.k)
        (row,) = source.predict([Point("matmul", burst.params, ("torch",), "sustained")])
        assert llama.predict(call).time_s == pytest.approx(call.count * row.predicted_s)


@gpus
@pytest.mark.parametrize("experiment", ["matmul", "fusion", "attention", "decode", "linear"])
def test_a_row_is_its_kernels_priced_on_its_card(gpu, experiment):
    source = sources.predicted(gpu)
    for row in source.predict([point(experiment, source.device)]):
        if row.prediction:
            each = [predict([call], source.card()).time_s for call in row.cost.kernels]
            assert row.predicted_s == pytest.approx(sum(each))
