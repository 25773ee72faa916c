"""Every kernel of the CUDA engine is there, and runs on at least one of the samples."""

import pytest
from helpers import net, workspace_on
from samples import samples, with_gradients

from recaffe.operators.cuda import CUDA
from recaffe.runtime import Workspace

# Written out, so that a kernel cannot go missing together with its test.
KERNELS = """
    Add AddGradient AffineChannel AffineChannelGradient Alias AliasWithName AveragePool AveragePoolGradient
    AveragedLoss AveragedLossGradient ChannelShuffle ChannelShuffleGradient ColwiseMax ColwiseMaxGradient
    Concat ConstantFill Conv ConvGradient ConvTranspose ConvTransposeGradient Copy Div DivGradient Dropout
    DropoutGrad EnsureDense Exp ExpandDims FC FCGradient Flatten FlattenToVec InstanceNorm
    InstanceNormGradient LRN LRNGradient LabelCrossEntropy LabelCrossEntropyGradient LeakyRelu
    LeakyReluGradient Log MatMul MaxPool MaxPoolGradient MergeDim MomentumSGDUpdate Mul MulGradient NCHW2NHWC
    NHWC2NCHW NegateGradient Negative OnnxCheckShape OnnxSqueeze OnnxUnsqueeze PRelu PReluGradient PadImage
    PadImageGradient PrependDim ReduceBackMax ReduceBackMaxGradient ReduceBackMean ReduceBackMeanGradient
    ReduceBackSum ReduceBackSumGradient ReduceFrontMax ReduceFrontMaxGradient ReduceFrontMean
    ReduceFrontMeanGradient ReduceFrontSum ReduceFrontSumGradient ReduceL1 ReduceL1Gradient ReduceL2
    ReduceL2Gradient ReduceMax ReduceMaxGradient ReduceMean ReduceMeanGradient ReduceMin ReduceMinGradient
    ReduceSum ReduceSumGradient Relu ReluGradient Reshape ResizeLike ResizeNearest ResizeNearestGradient
    RoIAlign RoIAlignGradient RoiAlign RowwiseMax RowwiseMaxGradient Rsqrt Scale Sigmoid SigmoidGradient
    Softmax SoftmaxGradient SpatialBN SpatialBNGradient Split Sqr Sqrt Squeeze StopGradient Sub SubGradient
    Sum SumElements SumElementsGradient Tanh TanhGradient Transpose UpsampleNearest UpsampleNearestGradient
    WeightedSum ZerosLike
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def nets():
    return [(with_gradients(sample), sample.feeds) for sample in samples(3)]


def runs_on_the_gpu(name, definition, feeds):
    """Alone, so that no pass or neighbour does its work. test_kernels.py checks the values."""
    plain, workspace = workspace_on("REFERENCE", **feeds), Workspace(device="cuda")
    index = [each.type for each in definition.op].index(name)
    plain.run_net_once(net(*definition.op[:index]))
    for blob in definition.op[index].input:
        workspace.feed_blob(blob, plain.fetch_blob(blob))
    workspace.create_net(net(definition.op[index], outputs=definition.op[index].output))
    return workspace.benchmark("net", 0, 1, per_layer=False).layers[0].kernel.startswith("CUDA")


def test_the_list_has_every_kernel():
    assert sorted(kind.type_name for kind in CUDA.kernels) == KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_runs(name, nets):
    uses = (each for each in nets if any(op.type == name for op in each[0].op))
    assert any(runs_on_the_gpu(name, *each) for each in uses)
