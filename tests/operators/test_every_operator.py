"""Every registered operator, through its shape rule, each engine, an empty batch and its gradients."""

import numpy as np
import pytest
from helpers import net, workspace_on
from kernel_checks import assert_matches_the_reference
from samples import has_second_gradient, samples, with_gradients

from caffe2.python import core
from caffe2.python.gradient_checker import check_gradients, check_second_gradients
from recaffe.operators import OPERATORS, Spec
from recaffe.runtime.graph.building import Nested
from recaffe.runtime.graph.host import ControlFlow
from recaffe.runtime.inference import infer_shapes

FULL, EMPTY = samples(3), samples(0)
NAMES = [f"{each.definition.type}-{index}" for index, each in enumerate(FULL)]
DIFFERENTIABLE = [pytest.param(each, id=name) for each, name in zip(FULL, NAMES) if each.differentiable]
for each in FULL + EMPTY:
    each.definition.device_option.random_seed = 1

NOT_ZERO_WHEN_EMPTY = ("Perplexity", "Shape", "Iter", "CreateMutex")
# Gradients agree to about the precision in which they are stored.
TOLERANCES = {"float16": 5e-3, "float32": 1e-4, "float64": 1e-6}


def all_blobs(definition, feeds, engine):
    workspace = workspace_on(engine, **feeds)
    workspace.run_net_once(definition)
    return {name: workspace.blob(name).read().array for op in definition.op for name in op.output}


def test_every_operator_has_a_sample():
    covered = {OPERATORS[op.type] for each in FULL for op in with_gradients(each).op}
    built_in = {kind for kind in OPERATORS.values() if kind.arguments_from().__module__.startswith("recaffe")}
    # Those with effects need files, a workspace or other ranks, so they have tests of their own. So do loops.
    lacking = (kind for kind in built_in - covered if not (kind.has_effects or issubclass(kind, Nested)))
    assert sorted(kind.type_name for kind in lacking) == ["ZeroGradient"]  # which gives nothing


@pytest.mark.parametrize("batches", list(zip(FULL, EMPTY)), ids=NAMES)
def test_engines_agree_with_each_other_and_with_the_shape_rule(batches):
    for sample in batches:
        definition = with_gradients(sample)
        tuned = all_blobs(definition, sample.feeds, "NUMBA")
        expected = assert_matches_the_reference(definition, sample.feeds, tuned)
        inferred = infer_shapes([definition], {name: Spec.of(x) for name, x in sample.feeds.items()})
        assert "y0" in inferred or issubclass(OPERATORS[sample.definition.type], ControlFlow)
        for name, want in expected.items():
            assert inferred.get(name, Spec.of(want)) == Spec.of(want) == Spec.of(tuned[name])
            assert want.dtype.kind != "f" or np.isfinite(want).all(), name


@pytest.mark.parametrize(("full", "empty"), list(zip(FULL, EMPTY)), ids=NAMES)
def test_an_empty_batch_keeps_the_other_dimensions(full, empty):
    y, nothing = (all_blobs(net(s.definition), s.feeds, "REFERENCE")["y0"] for s in (full, empty))
    if full.definition.type == "WeightedSample":  # which gives Caffe2's empty vector for its one column
        y = y[:, 0]
    assert y.ndim == nothing.ndim and y.dtype == nothing.dtype
    assert all(size in (0, expected) for size, expected in zip(nothing.shape, y.shape))
    assert nothing.shape.count(0) <= 1
    assert full.definition.type in NOT_ZERO_WHEN_EMPTY or not nothing.any()


def in_type(sample, dtype):
    """Boxes stay float32, so that their samples do not move."""
    fixed = {"x1"} if sample.definition.type.lower().startswith("roi") else set()
    return {n: x.astype(dtype) if x.dtype == "f4" and n not in fixed else x for n, x in sample.feeds.items()}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("sample", DIFFERENTIABLE)
def test_first_and_second_gradients_match_finite_differences(sample, dtype):
    definition, feeds, y = sample.definition, in_type(sample, dtype), sample.graded
    first_float = next(name for name, x in feeds.items() if x.dtype.kind == "f")
    assert first_float in check_gradients([definition], feeds, [y], step=1e-6, tolerance=TOLERANCES[dtype])
    first, _ = core.GradientRegistry.GetGradientForOp(
        definition, ["dy" if name == y else None for name in definition.output]
    )
    if has_second_gradient(first, sample):
        assert f"{y}_first" in check_second_gradients([definition], feeds, [y], 1e-6, TOLERANCES[dtype])


def test_reductions_pools_and_rois_all_have_second_gradients():
    families = ("reductions", "pooling", "resampling", "roi")
    kinds = [kind for kind in OPERATORS.values() if kind.__module__.rpartition(".")[2] in families]
    assert len(kinds) > 20
    assert all(kind.gradient_type.gradient_type for kind in [*kinds, OPERATORS["InstanceNorm"]])
