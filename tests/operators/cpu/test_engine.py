"""Every kernel of the NUMBA engine runs, on every sample that it should take, and gives the right answer."""

import collections
import dataclasses

import numpy as np
import pytest
from guarded import check_bounds
from helpers import net, op, workspace_on
from kernel_checks import assert_matches_the_reference, kernels_only
from samples import samples, with_gradients

from recaffe.operators import OPERATORS
from recaffe.operators.cpu import NUMBA
from recaffe.runtime.graph.parsing import parse_operator

# Written out, so that a kernel cannot go missing together with its test.
KERNELS = """
    Adam Alias AliasWithName ArgMax ArgMin AveragePool AveragePoolGradient BatchGather BatchMatMul
    ChannelShuffle ColwiseMax Concat ConstantFill Conv ConvGradient ConvTranspose ConvTransposeGradient Copy
    DeformPatches DeformPatchesGradient Dropout EnsureDense Expand ExpandDims FC FCGradient FCTransposed
    Flatten FlattenToVec GRUUnit GRUUnitGradient Gather GroupNorm InstanceNorm InstanceNormGradient Int8Add
    Int8AddRelu Int8AveragePool Int8AveragePoolRelu Int8ChannelShuffle Int8Concat Int8Conv Int8ConvRelu
    Int8ConvTranspose Int8Dequantize Int8FC Int8FCRelu Int8Flatten Int8LeakyRelu Int8MaxPool Int8MaxPoolRelu
    Int8Quantize Int8Relu Int8Reshape Int8ResizeNearest Int8RoIAlign Int8Sigmoid Int8Slice Int8Sum Int8SumRelu
    Int8Transpose LRN LSTMUnit LSTMUnitGradient LayerNorm MatMul MaxPool MaxPoolGradient MergeDim NCHW2NHWC
    NHWC2NCHW NegateGradient NumpyTile OnnxCheckShape OnnxConvInteger OnnxCumulative OnnxDynamicQuantize
    OnnxGatherElements OnnxGatherND OnnxGridSample OnnxInt8Add OnnxInt8Conv OnnxInt8ConvTranspose OnnxInt8FC
    OnnxLogSoftmax OnnxMatMulInteger OnnxPad OnnxReduce OnnxResize OnnxScatterElements OnnxScatterND OnnxSlice
    OnnxSqueeze OnnxUnsqueeze PadImage PrependDim Range
    ReduceBackMax ReduceBackMean ReduceBackMeanGradient ReduceBackSum
    ReduceBackSumGradient ReduceFrontMax ReduceFrontMean ReduceFrontMeanGradient ReduceFrontSum
    ReduceFrontSumGradient ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMeanGradient ReduceMin ReduceSum
    ReduceSumGradient Reshape ResizeLike ResizeNearest RoIAlign RoIAlignGradient RoIAlignRotated RoIPool
    RoiAlign RowwiseMax Slice Softmax SparseLengthsMean SparseLengthsMean8BitsRowwise
    SparseLengthsMeanFused2BitRowwise SparseLengthsMeanFused4BitRowwise SparseLengthsMeanFused8BitRowwise
    SparseLengthsSum SparseLengthsSum8BitsRowwise SparseLengthsSumFused2BitRowwise
    SparseLengthsSumFused4BitRowwise SparseLengthsSumFused8BitRowwise SparseLengthsWeightedMean8BitsRowwise
    SparseLengthsWeightedSum SparseLengthsWeightedSum8BitsRowwise SparseLengthsWeightedSumFused2BitRowwise
    SparseLengthsWeightedSumFused4BitRowwise SparseLengthsWeightedSumFused8BitRowwise SpatialBN
    SpatialBNGradient Split Squeeze StopGradient SumElements SumSqrElements Tile TopK Transpose
    UpsampleBilinear UpsampleNearest ZerosLike
""".split()  # noqa: SIM905
# These have theirs generated.
GENERATED = """
    Abs AbsGradient AcosGradient Adadelta Adagrad Add AddGradient AffineChannel AffineChannelGradient And
    AsinGradient AtanGradient BitwiseAnd BitwiseOr BitwiseXor Cast CbrtGradient Ceil Clip ClipGradient
    ClipTensorByScaling Conditional Cos CosGradient CosineSimilarity CosineSimilarityGradient Cube
    CubeGradient Div DivGradient DotProduct DotProductGradient DropoutGrad EQ ElementwiseLinear
    ElementwiseLinearGradient Elu EluGradient Erf ErfGradient Exp FP32MomentumSGDUpdate Floor GE GT Gelu
    GeluGradient HardSigmoid HardSigmoidGradient IsNaN L1Distance L1DistanceGradient LE LT LayerNormGradient
    LeakyRelu LeakyReluGradient Log Log1p Log1pGradient Logit LogitGradient Max MaxGradient Mean Min
    MinGradient Mish MishGradient MomentumSGD MomentumSGDUpdate Mul MulGradient NE Negative Normalize
    NormalizeGradient NormalizeL1 NormalizeL1Gradient Not OnnxDequantize OnnxExpm1
    OnnxQuantize OnnxRound Or PRelu PReluGradient Pow PowGradient RMSNorm
    RMSNormGradient Reciprocal ReciprocalGradient Relu ReluGradient ReluN ReluNGradient ReplaceNaN RmsProp
    Rsqrt RsqrtGradient Scale Selu SeluGradient Sigmoid SigmoidGradient Sign Sin SinGradient SoftmaxGradient
    Softplus SoftplusGradient Softsign SoftsignGradient Sqr Sqrt SquaredL2Distance SquaredL2DistanceGradient
    Sub SubGradient Sum Swish SwishGradient Tan TanGradient Tanh TanhGradient ThresholdedRelu
    ThresholdedReluGradient WeightedSum Where Xor
""".split()  # noqa: SIM905


def is_left_to_the_reference(op, inputs):
    """The forms of these operators that their kernels are known not to take."""
    forward, ports = getattr(op, "forward", op), [port.name for port in op.signature.inputs[: len(inputs)]]
    return (
        op.random
        or (op.type_name.startswith("Reduce") and "lengths" in ports)
        or (op.type_name == "OnnxResize" and (op.mode == "cubic" or op.antialias or op.crops))
        or (op.type_name == "OnnxReduce" and op.reducer.startswith("Log"))
        or (op.type_name == "OnnxGridSample" and op.mode != "linear")
        or (op.type_name.startswith("OnnxScatter") and op.reduction != "none")
        or (op.type_name == "OnnxPad" and inputs[1].min() < 0)
        or (op.type_name == "TopK" and op(*inputs)[1].min() < 0)
        or (op.type_name == "ConstantFill" and (len(inputs) > 1 or op.input_as_shape))
        or (op.type_name in ("ConstantFill", "Gather") and op(*inputs)[0].dtype.char in "Oed")
        or (op.type_name == "Int8Conv" and op.order == "NCHW")
        or (op.type_name == "RoIAlignGradient" and forward.mode != "avg")
        or (forward.type_name == "SpatialBN" and forward.is_test)  # forward, it becomes an AffineChannel
    )


@pytest.fixture(scope="module")
def uses():
    """By type, each operator of the samples and of their gradients, with the inputs that it gets."""
    found = collections.defaultdict(list)
    for sample in samples(3):
        workspace = workspace_on("REFERENCE", **sample.feeds)
        for definition in with_gradients(sample).op:
            if definition.type in KERNELS + GENERATED:
                feeds = {name: workspace.blob(name).read().array for name in definition.input}
                is_its_own = definition.type == sample.definition.type or "Grad" in definition.type
                inputs = [feeds[name] for name in definition.input]
                if is_its_own and not is_left_to_the_reference(parse_operator(definition), inputs):
                    found[definition.type].append((definition, feeds))
            workspace.run_operator_once(definition)
    return found


def test_the_list_has_every_kernel():
    ours = [kind for kind, kernel in NUMBA.kernels.items() if kernel.lower.__module__.startswith("recaffe.")]
    # Those that only the compiler makes are tested with the loops that they serve.
    assert sorted(kind.type_name for kind in ours if kind.type_name in OPERATORS) == KERNELS


def test_a_range_up_to_a_size_has_a_kernel():
    """One up to a number that is fed has no shape until it has run, so Range's sample cannot reach it."""
    workspace = workspace_on("NUMBA", x=np.zeros(40, "f4"))
    workspace.create_net(net(op("Shape", "x", "size"), op("Range", "size", "y"), outputs=["y"]))
    for size in (300, 290, 3):
        workspace.feed_blob("x", np.zeros(size, "f4"))
        with kernels_only():
            workspace.run_net("net")
        assert workspace.fetch_blob("y").tolist() == list(range(size))


@pytest.mark.parametrize("name", [name for name in KERNELS + GENERATED if name != "Range"])
def test_a_kernel_runs_its_samples(name, uses, monkeypatch):
    """Within fences, so that a stray access at this vector width ends the process."""
    kernel, lowered = NUMBA.kernels[OPERATORS[name]] if name in KERNELS else NUMBA.elementwise, []

    def lower(op, ctx):
        lowered.append(kernel.lower(op, ctx))
        return lowered[-1]

    if name in KERNELS:
        monkeypatch.setitem(NUMBA.kernels, OPERATORS[name], dataclasses.replace(kernel, lower=lower))
    else:
        monkeypatch.setattr(NUMBA, "elementwise", dataclasses.replace(kernel, lower=lower))
    check_bounds(monkeypatch)
    assert uses[name], "it has no sample"
    for definition, feeds in uses[name]:
        lowered.clear()
        workspace, alone = workspace_on("NUMBA", **feeds), net(definition, outputs=definition.output)
        with kernels_only():
            workspace.run_net_once(alone)
        assert lowered and None not in lowered
        blobs = {output: workspace.blob(output).read().array for output in definition.output}
        assert_matches_the_reference(alone, feeds, blobs)
