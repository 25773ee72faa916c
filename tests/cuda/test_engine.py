"""Every kernel of the CUDA engine is there, and runs on at least one of the samples."""

import pytest
from helpers import net, workspace_on
from samples import samples, with_gradients

from recaffe.operators import OPERATORS
from recaffe.operators.cuda import CUDA
from recaffe.runtime import Workspace

# Written out, so that a kernel cannot go missing together with its test.
KERNELS = """
    Accuracy Adam Alias AliasWithName AveragePool AveragePoolGradient AveragedLoss AveragedLossGradient
    BatchGather BatchGatherGradient BatchMatMul BatchMatMulGradient ChannelBackpropStats ChannelShuffle
    ChannelShuffleGradient ChannelStats ColwiseMax ColwiseMaxGradient Concat ConstantFill Conv ConvGradient
    ConvTranspose ConvTransposeGradient Copy CrossEntropy CrossEntropyGradient Dropout EnsureDense Expand
    ExpandDims ExpandGradient FC FCGradient FCTransposed FCTransposedGradient Flatten FlattenToVec GRUUnit
    GRUUnitGradient Gather Glu GluGradient GroupNorm GroupNormGradient InstanceNorm InstanceNormGradient LRN
    LRNGradient LSTMUnit LSTMUnitGradient LabelCrossEntropy LabelCrossEntropyGradient Lars LayerNorm
    LayerNormGradient LengthsIndicesInGradientMeanGradient LengthsIndicesInGradientSumGradient LengthsMax
    LengthsMaxWithMainInputAndForwardOutputGradient LengthsMean LengthsMeanGradient LengthsSum
    LengthsSumGradient LengthsWeightedSum LengthsWeightedSumGradient LengthsWeightedSumWithMainInputGradient
    LpNorm LpNormGradient MakeTwoClass MakeTwoClassGradient MarginRankingCriterion
    MarginRankingCriterionGradient MatMul MaxPool MaxPoolGradient MeanGradient MergeDim NCHW2NHWC NHWC2NCHW
    NegateGradient NumpyTile NumpyTileGradient OneHot OnnxCheckShape OnnxLogSoftmax OnnxSlice OnnxSqueeze
    OnnxUnsqueeze PadImage PadImageGradient PrependDim ReduceBackMax ReduceBackMaxGradient ReduceBackMean
    ReduceBackMeanGradient ReduceBackSum ReduceBackSumGradient ReduceFrontMax ReduceFrontMaxGradient
    ReduceFrontMean ReduceFrontMeanGradient ReduceFrontSum ReduceFrontSumGradient ReduceL1 ReduceL1Gradient
    ReduceL2 ReduceL2Gradient ReduceMax ReduceMaxGradient ReduceMean ReduceMeanGradient ReduceMin
    ReduceMinGradient ReduceSum ReduceSumGradient ReduceTailSum ReduceTailSumGradient Reshape ResizeLike
    ResizeNearest ResizeNearestGradient RoIAlign RoIAlignGradient RoiAlign RowMul RowWiseSparseAdagrad
    RowWiseSparseAdam RowwiseMax RowwiseMaxGradient ScatterAssign ScatterWeightedSum SequenceMask
    SigmoidCrossEntropyWithLogits SigmoidCrossEntropyWithLogitsGradient Slice SliceGradient SmoothL1Loss
    SmoothL1LossGradient Softmax SoftmaxWithLoss SoftmaxWithLossGradient SparseAdadelta SparseAdagrad
    SparseAdam SparseLengthsIndicesInGradientMeanGradient SparseLengthsIndicesInGradientSumGradient
    SparseLengthsIndicesInGradientWeightedSumGradient
    SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient SparseLengthsMax SparseLengthsMean
    SparseLengthsMeanGradient SparseLengthsSum SparseLengthsSumGradient SparseLengthsWeightedSum
    SparseLengthsWeightedSumGradient SparseLengthsWeightedSumWithMainInputGradient SparseMomentumSGDUpdate
    SparseToDense SparseUnsortedSegmentMean SparseUnsortedSegmentMeanGradient SparseUnsortedSegmentSum
    SparseUnsortedSegmentSumGradient SparseUnsortedSegmentWeightedSum SparseUnsortedSegmentWeightedSumGradient
    SpatialBN SpatialBNGradient SpatialSoftmaxWithLoss SpatialSoftmaxWithLossGradient Split SquareRootDivide
    Squeeze StopGradient SumElements SumElementsGradient SumReduceLike SumSqrElements SumSqrElementsGradient
    Tile TileGradient Transpose UnsortedSegmentMean UnsortedSegmentMeanGradient UnsortedSegmentSum
    UnsortedSegmentSumGradient UnsortedSegmentWeightedSum UnsortedSegmentWeightedSumGradient UpsampleNearest
    UpsampleNearestGradient WeightedSigmoidCrossEntropyWithLogits
    WeightedSigmoidCrossEntropyWithLogitsGradient WeightedSumGradient ZerosLike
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
    assert sorted(kind.type_name for kind in CUDA.kernels if kind.type_name in OPERATORS) == KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_runs(name, nets):
    uses = (each for each in nets if any(op.type == name for op in each[0].op))
    assert any(runs_on_the_gpu(name, *each) for each in uses)
