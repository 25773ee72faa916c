import pickle

import numpy as np
import pytest
from helpers import net, op

from caffe2.python import core, workspace
from recaffe.proto import OperatorError


def product(inputs, outputs):
    outputs[0].reshape(inputs[0].shape)
    outputs[0].data[...] = inputs[0].data * inputs[1].data


def product_gradient(inputs, outputs):
    a, b, _, dy = (tensor.data for tensor in inputs)
    outputs[0].feed(dy * b)
    outputs[1].feed(dy * a)


def fetched(model, *names):
    workspace.FeedBlob("a", np.float32([1, 2]))
    workspace.FeedBlob("b", np.float32([3, 4]))
    workspace.RunNetOnce(model)
    return [workspace.FetchBlob(name).tolist() for name in names]


def test_a_function_and_its_gradient_run_between_other_operators():
    model = core.Net("model")
    y = model.Python(product, product_gradient)([model.Scale("a", "twice", scale=2.0), "b"], "y")
    model.AddGradientOperators([model.Scale(y, "z", scale=10.0)])
    assert fetched(model, "z", "a_grad", "b_grad") == [[60, 160], [60, 80], [20, 40]]


def test_gradients_may_be_chosen_and_an_unused_outputs_is_zero():
    def twins(inputs, outputs):
        for output in outputs:
            output.feed(inputs[1].data)

    def gradient(inputs, outputs):
        assert len(inputs) == 2 + 3 + 2
        outputs[0].feed(inputs[5].data + 5 * inputs[6].data)

    model = core.Net("model")
    model.Python(twins, gradient, grad_output_indices=[0, 2], grad_input_indices=[1])(
        ["a", "b"], ["p", "q", "r"]
    )
    assert "a" not in model.AddGradientOperators(["r"])
    assert fetched(model, "b_grad") == [[5, 5]]


def test_a_function_runs_once_in_each_run_and_may_work_in_place():
    calls = []

    def double(inputs, outputs):
        calls.append(inputs[0].data.tolist())
        outputs[0].data[...] *= 2

    model = core.Net("model")
    model.Relu(model.Python((lambda f: f, [double], {}))(model.Copy("a", "h"), "h"), "y")
    assert fetched(model, "y", "h", "a") == [[2, 4], [2, 4], [1, 2]]
    assert calls == [[1, 2]]


def test_a_function_may_use_the_workspace():
    def swap(inputs, outputs, blobs):
        blobs.blobs["b"].feed(blobs.blobs["h"].fetch())
        blobs.create_blob("new").feed(blobs.blobs["a"].fetch())

    model = core.Net("model")
    model.Negative("a", "h")
    model.Proto().op.append(core.CreatePythonOperator(swap, [], [], pass_workspace=True))
    model.Copy("b", "y")
    assert fetched(model, "y", "b", "new") == [[-1, -2], [-1, -2], [1, 2]]


def test_faults_name_the_operator():
    failing, lazy = core.Net("failing"), core.Net("lazy")
    failing.Python(lambda inputs, outputs: 1 / 0)("a", "y")
    lazy.Python(lambda inputs, outputs: None)("a", "y")
    with pytest.raises(OperatorError, match=r"Python \(a -> y\): ZeroDivisionError") as caught:
        fetched(failing)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(OperatorError, match="did not write its output 'y'"):
        fetched(lazy)
    with pytest.raises(OperatorError, match="grad_f"):
        lazy.AddGradientOperators(["y"])


def test_a_file_cannot_bring_code_or_guess_a_function(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    core.Net("other").Python(product)
    with pytest.raises(OperatorError, match="never unpickles"):
        fetched(net(op("Python", "a", "y", pickled_builder=pickle.dumps(Touch()))))
    with pytest.raises(OperatorError, match="registered no function 'product'"):
        fetched(net(op("Python", "a b", "y", token="product")))
    assert not (tmp_path / "ran").exists()
