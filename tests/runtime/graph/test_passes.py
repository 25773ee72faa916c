import numpy as np
import pytest
from helpers import assert_close, kernels, net, normal, op, positive, workspace_on
from hypothesis import strategies as st

from caffe2.python.gradient_checker import check_decomposition
from recaffe.operators import OPERATORS
from recaffe.proto import DeviceOption
from recaffe.runtime import optimize, optimize_model, set_device
from recaffe.runtime.optimization import DEFAULT_PASSES, rules
from recaffe.runtime.scanning import Program, scan_pass

images = st.tuples(st.integers(0, 2), st.just(4), st.integers(2, 5), st.integers(2, 5)).map(
    lambda shape: normal(*shape)
)


def types(definition):
    return [each.type for each in definition.op]


def chain(x, *steps, outputs=("y",), left=None, **weights):
    """Each step is an operator type, its inputs, its outputs, and perhaps its arguments."""
    program = Program({"x": x}, weights, outputs=outputs, left=left)
    for kind, reads, writes, *arguments in steps:
        program.add(kind, reads, writes, **(arguments[0] if arguments else {}))
    return program


CASTS = [
    ("Relu", "x", "a"),
    ("Cast", "a", "b", {"to": 1}),
    ("Relu", "b", "c"),
    ("Cast", "c", "d", {"to": 12}),
    ("Cast", "d", "y", {"to": 1}),
]


@pytest.mark.parametrize("with_shapes", [False, True])
@pytest.mark.parametrize(
    ("steps", "outputs", "lossy", "left"),
    [
        (
            [("Relu", "x", "a"), ("Relu", "a", "z"), ("Scale", "a", "b"), ("Scale", "b", "y")],
            "yz",
            False,
            "Relu Relu Scale",
        ),
        ([("Relu", "x", "a"), ("Scale", "a", "b"), ("Scale", "b", "y")], "y", False, "Relu"),
        ([("Scale", "x", "a"), ("Scale", "a", "b"), ("Relu", "b", "y")], "y", False, "Scale Relu"),
        (CASTS, "y", True, "Relu Relu"),
        (CASTS, "y", False, "Relu Relu Cast Cast"),
    ],
)
def test_identity_clean_up_leaves_exactly(steps, outputs, lossy, left, with_shapes):
    programs = images.map(lambda x: chain(x, *steps, outputs=outputs, left=left.split()))
    scan_pass(
        programs,
        ["identity_op_clean"],
        examples=4,
        lossy=lossy,
        tolerance=1e-2 if lossy else 0,
        with_shapes=with_shapes,
    )


@pytest.mark.parametrize(
    ("kind", "outputs", "arguments", "removed"),
    [
        *((kind, "y", {}, True) for kind in ("Copy", "Alias", "Sum", "Concat", "Scale")),
        ("Dropout", "y mask", {"is_test": 1}, True),
        ("Transpose", "y", {"axes": [0, 1]}, True),
        ("Reshape", "y old", {"shape": [0, -1]}, True),
        ("Reshape", "y old", {"shape": [-1]}, False),
        ("Transpose", "y", {}, False),
        ("Scale", "y", {"bias": 1.0}, False),
        ("Dropout", "y mask", {}, False),
        ("Concat", "y", {"add_axis": 1}, False),
        ("Cast", "y", {"to": 13}, False),
        ("CopyGPUToCPU", "y", {}, False),
    ],
)
def test_what_counts_as_an_identity(kind, outputs, arguments, removed):
    before = net(op("Relu", "x", "a"), op(kind, "a", outputs, **arguments), outputs=["y"])
    assert (
        types(optimize(before, ["identity_op_clean"], inputs={"x": (2, 3)})) == ["Relu", kind][: 2 - removed]
    )


def test_an_identity_stays_where_removing_it_would_show():
    pair = op("Relu", "x", "a"), op("Copy", "a", "y")
    moved = net(*pair)
    moved.op[1].device_option.device_type = 1
    overwriting = net(op("Relu", "x", "a"), op("Sqr", "x", "b"), op("Copy", "a", "x"))
    through_int = net(pair[0], op("Cast", "a", "b", to=2), op("Cast", "b", "y", to=1))
    for before, keep in ((net(*pair), ["a"]), (moved, []), (overwriting, []), (through_int, [])):
        assert optimize(before, ["identity_op_clean"], keep, lossy=True) == before
    from_bytes = net(op("Cast", "x", "a", to=1), op("Relu", "a", "y"))
    assert optimize(from_bytes) == from_bytes


def spelled_out(x, axes, style, affine_shape):
    """A normalization as exporters write it."""
    mean = {"axes": axes}
    steps = [("ReduceMean", "x", "m", mean), ("Sub", "x m", "c")]
    if style == "moments":
        steps += [
            ("Sqr", "x", "q"),
            ("ReduceMean", "q", "mq", mean),
            ("Mul", "m m", "mm"),
            ("Sub", "mq mm", "v"),
        ]
    else:
        steps += [
            ("Pow", "c", "q", {"exponent": 2.0}) if style == "divide" else ("Mul", "c c", "q"),
            ("ReduceMean", "q", "v", mean),
        ]
    steps.append(("Add", "v eps", "v"))
    steps += (
        [("Sqrt", "v", "s"), ("Div", "c s", "u")]
        if style == "divide"
        else [("Rsqrt", "v", "s"), ("Mul", "s c", "u")]
    )
    weights = {
        "eps": np.float32([0.1]),
        "gamma": normal(*affine_shape),
        "beta": normal(*affine_shape, seed=1),
    }
    return chain(x, *steps, ("Mul", "u gamma", "y"), ("Add", "y beta", "y"), **weights)


@st.composite
def exported_norms(draw):
    x, style = draw(images), draw(st.sampled_from(["divide", "multiply", "moments"]))
    axes, shape, kind = draw(
        st.sampled_from(
            [
                ([2, 3], (4, 1, 1), "InstanceNorm"),
                ([1, 2], x.shape[3:], "InstanceNorm"),
                ([-1], x.shape[3:], "LayerNorm"),
                ([1, 2, 3], x.shape[1:], "LayerNorm"),
            ]
        )
    )
    program = spelled_out(x, axes, style, shape)
    program.left = [kind]
    return program


def test_an_exported_normalization_is_recognized():
    scan_pass(exported_norms(), ["recognize_norms", "fold_constants"], examples=40, tolerance=1e-4)


def test_a_plan_runs_an_exported_normalization_as_one_kernel_and_follows_its_epsilon():
    program = spelled_out(normal(2, 4, 5, 5), [2, 3], "divide", (1, 4, 1, 1))
    plain, tuned = both = [
        workspace_on(engine, **program.inputs, **program.weights) for engine in ("REFERENCE", "NUMBA")
    ]
    for epsilon in (0.1, 3.0):
        for workspace in both:
            workspace.feed_blob("eps", np.float32([epsilon]))
            workspace.nets() or workspace.create_net(program.nets()[1])
            workspace.run_net("scanned")
        assert [kernel for kernel in kernels(tuned, "scanned") if "NUMBA" in kernel] == ["NUMBA planes"]
        for name in "ycs":
            assert_close(tuned.fetch_blob(name), plain.fetch_blob(name))


def test_near_misses_are_not_normalizations():
    for index, change in ((3, {"axes": [3]}), (2, {"exponent": 3.0}), (0, {"axes": [2, 3], "keepdims": 0})):
        program = spelled_out(normal(4, 4, 4, 4), [2, 3], "divide", (4, 1, 1))
        old = program.operators[index]
        program.operators[index] = op(old.type, old.input, old.output, **change)
        assert optimize_model(*program.nets(), ["recognize_norms"], inputs=program.inputs).changes == {
            "recognize_norms": 0
        }


COMPOSITES = [
    ("InstanceNorm", 2, 3, {}),
    ("InstanceNorm", 2, 3, {"order": "NHWC"}),
    ("GroupNorm", 2, 3, {"group": 2}),
    ("GroupNorm", 2, 1, {"group": 2, "order": "NHWC"}),
    ("LayerNorm", 0, 3, {}),
    ("LayerNorm", 0, 3, {"axis": -2}),
    ("LayerNorm", 2, 3, {"axis": -1, "elementwise_affine": 1}),
    ("SpatialBN", 4, 1, {"is_test": 1}),
    ("SpatialBN", 4, 1, {"is_test": 1, "order": "NHWC"}),
    ("Softmax", 0, 1, {}),
]


def composite(kind, parameters, outputs, arguments):
    return op(kind, ["x", *"pqrs"[:parameters]], ["y", "mean", "spread"][:outputs], **arguments)


@pytest.mark.parametrize(
    ("dtype", "forward", "backward"), [("f4", 1e-5, 1e-5), ("f8", 1e-14, 1e-13), ("f2", 2e-3, 5e-3)]
)
@pytest.mark.parametrize("shape", [(3, 4, 4), (2, 4, 3, 4), (2, 4, 2, 3, 4), (0, 4, 3, 4)])
@pytest.mark.parametrize("case", COMPOSITES)
def test_a_decomposition_equals_its_operator(case, shape, dtype, forward, backward):
    inputs = [normal(*shape), *(positive(4, seed=k) for k in range(case[1]))]
    check_decomposition(composite(*case), [x.astype(dtype) for x in inputs], forward, backward)


@pytest.mark.parametrize("shape", [(8, 32, 32, 64), (3, 32)])
def test_instance_norm_decomposes_at_full_size_and_at_rank_two(shape):
    check_decomposition(
        composite("InstanceNorm", 2, 3, {}), [normal(*shape), normal(32), normal(32, seed=1)], 1e-5
    )


@pytest.mark.parametrize("case", COMPOSITES[:3] + COMPOSITES[6:7])
def test_a_decomposed_norm_runs_as_one_kernel_again(case):
    workspace = workspace_on("NUMBA", x=normal(2, 4, 3, 4), p=normal(4), q=normal(4, seed=1))
    whole = net(composite(case[0], case[1], 1, case[3]), outputs=["y"])
    workspace.run_net_once(whole)
    expected = workspace.fetch_blob("y")
    workspace.create_net(optimize(whole, ["decompose"])).run()
    assert_close(workspace.fetch_blob("y"), expected)
    assert sum(kernel not in ("removed", "fused", "NUMBA view") for kernel in kernels(workspace)) == 1


@st.composite
def tangled(draw):
    """Operators on a few names, so that they work in place, share inputs and overwrite one another."""
    weights = {"w": normal(4, 4, 1, 1), "v": positive(4), "u": positive(4, seed=1), "eps": np.float32([0.1])}
    program, names = Program({"x": draw(images), "flag": np.array(draw(st.booleans()))}, weights), ["x"]
    for _ in range(draw(st.integers(3, 9))):
        x, other = draw(st.sampled_from(names[-1:] * 3 + names)), draw(st.sampled_from(names))
        y, kind = draw(st.sampled_from("abcx")), draw(st.integers(0, 11))
        if kind < 3:
            program.add(["Copy", "Scale", "Tanh"][kind], [x], [y])
        elif kind == 3:
            program.add("Add", [x, other], [y])
        elif kind == 4:
            program.add("Tanh", [x], "t").add("Tanh", [x], "s").add("Mul", "t s", [y])
        elif kind == 5:
            program.add("Conv", [x, "w"], "t").add("SpatialBN", "t v u u v", [y], is_test=1)
        elif kind == 6:
            program.add("Conv", [x, "w", "v"], [y]).add("Mul", [y, "u"], [y], broadcast=1, axis=1)
        elif kind == 7:
            program.add("Sqrt", "v", "root").add("Add", [x, "root"], [y], broadcast=1, axis=1)
        elif kind == 8:
            program.add("InstanceNorm", [x, "v", "u"], [y], epsilon=0.1)
        elif kind == 9:
            for part in spelled_out(normal(1), [2, 3], "divide", (1,)).operators[:-2]:
                rename = {"x": x, "u": y}
                program.operators.append(part)
                part.input[:], part.output[:] = (
                    [rename.get(n, n if n == "eps" else f"n_{n}") for n in side]
                    for side in (part.input, part.output)
                )
        elif kind == 10:
            program.add(
                "If",
                "flag",
                [],
                then_net=net(op("Tanh", [x], [y])),
                else_net=net(op("Negative", [other], [y])),
            )
        else:
            y, body = other, net(op("Add", [x, other], [other]), op("Scale", "turns", "turns", bias=-1.0))
            program.add("ConstantFill", [], "turns", value=2.0)
            program.add("While", "go", [], loop_net=body, cond_net=net(op("Cast", "turns", "go", to="BOOL")))
        names = [*(name for name in names if name != y), y]
    program.outputs = sorted({names[-1], draw(st.sampled_from(names))})
    return program


@pytest.mark.parametrize(
    "passes", [*([name] for name in (*DEFAULT_PASSES, "decompose")), DEFAULT_PASSES], ids="+".join
)
def test_every_pass_on_tangled_nets(passes):
    scan_pass(tangled(), passes, examples=60, tolerance=1e-4)


def test_the_harness_catches_a_wrong_pass_an_idle_one_and_a_wrong_list():
    def drop_relu(graph, node):
        if node.op.type_name != "Relu":
            return False
        graph.take_over(node.inputs[0], node.outputs[0])
        graph.remove(node)
        return True

    steps = ("Tanh", "x", "a"), ("Relu", "a", "y")
    programs = images.map(lambda x: chain(x, *steps))
    for strategy, passes, message in (
        (programs, [rules(drop_relu)], "y changed"),
        (programs, ["identity_op_clean"], "never fired"),
        (images.map(lambda x: chain(x, *steps, left=["Tanh"])), ["identity_op_clean"], "left"),
    ):
        with pytest.raises(AssertionError, match=message):
            scan_pass(strategy, passes)


@pytest.mark.parametrize(
    ("layer", "w", "after"),
    [
        (("Conv", "x w", "a", {"group": 2}), (6, 2, 1, 1), ("SpatialBN", "a v v v v", "b", {"is_test": 1})),
        (("ConvTranspose", "x w v", "a", {"group": 2}), (4, 3, 2, 2), ("AffineChannel", "a v v", "b")),
        (("FC", "x w v", "a", {"axis": 1}), (6, 36), ("Sub", "a v", "b")),
    ],
)
def test_scales_and_shifts_fold_into_the_layer_before(layer, w, after):
    last = ("Mul", "b v", "y", {"broadcast": 1, "axis": 1})
    program = chain(normal(2, 4, 3, 3), layer, after, last, left=[layer[0]], w=normal(*w), v=positive(6))
    scan_pass(st.just(program), ["fold_affine"], with_shapes=False)
    init, before = program.nets()
    assert types(optimize_model(init, before, ["fold_affine"], keep=["a"]).predict_net) == types(before)
    result = optimize_model(init, before, ["fold_affine"])
    assert (
        sorted(fill.output[0] for fill in result.init_net.op)
        == sorted(result.predict_net.external_input[1:])
        == ["y_b", "y_w"]
    )


def test_a_dummy_fill_of_the_input_is_not_a_constant():
    init = net(op("ConstantFill", [], "data", shape=[1]), op("XavierFill", [], "w", shape=[1]))
    before = net(op("Relu", "data", "a"), op("Sqr", "w", "b"), op("Add", "a b", "y"), outputs=["y"])
    assert optimize_model(init, before).predict_net == before


def test_devices_unknown_operators_and_the_input_net_survive():
    before = net(
        op("Relu", "x", "a", use_cudnn=1),
        op("Copy", "a", "b"),
        op("Mystery", "b", "c", k=1),
        op("Softmax", "c", "y"),
    )
    for each in before.op:
        each.device_option.CopyFrom(DeviceOption(device_type=1, device_id=2, random_seed=7))
    saved, after = before.SerializeToString(), optimize(before, ["identity_op_clean", "decompose"])
    assert (
        before.SerializeToString() == saved
        and after.op[1] == before.op[2]
        and after.op[0].arg == before.op[0].arg
    )
    assert all(each.device_option == before.op[0].device_option for each in after.op)
    assert {each.device_option.SerializeToString() for each in set_device(after, None).op} == {b"\x18\x07"}
    assert set_device(after, DeviceOption(device_type=6)).device_option.device_type == 6


def test_an_unknown_pass_or_blob_is_refused():
    before = net(op("Relu", "x", "relu1"))
    with pytest.raises(RuntimeError, match="did you mean 'decompose'"):
        optimize(before, ["decompos"])
    with pytest.raises(RuntimeError, match=r"cannot keep 'relu_1'.*did you mean 'relu1'"):
        optimize(before, keep=["relu_1"])


def test_a_kept_input_is_not_taken_for_a_weight():
    steps = ("Conv", "x w", "a"), ("Mul", "a z", "y")
    init, before = chain(normal(1, 2, 3, 3), *steps, w=normal(2, 2, 1, 1), z=normal(1)).nets()
    assert optimize_model(init, before).folded == ["w", "z"]
    assert optimize_model(init, before, keep=["z"]).predict_net == before


def test_groups_that_cut_across_channels_are_no_group_norm():
    program = spelled_out(normal(2, 3, 4, 4), [-1], "divide", (3,))
    core = [
        op(each.type, ["g" if name == "x" else name for name in each.input], each.output)
        for each in program.operators[:-2]
    ]
    for new, old in zip(core, program.operators):
        new.arg.extend(old.arg)
    program.operators = [
        op("Reshape", "x", "g shape", shape=[0, 2, -1]),
        *core,
        op("Reshape", "u shape", "u old"),
    ]
    program.add("Mul", "u gamma", "y", broadcast=1, axis=1).add("Add", "y beta", "y", broadcast=1, axis=1)
    program.left = ["Reshape", "LayerNorm", "Reshape", "Mul", "Add"]
    scan_pass(st.just(program), ["recognize_norms"])


@pytest.mark.parametrize("first", [op("Conv", "x w", "y"), op("Relu", "x", "y")], ids=["folded", "merged"])
def test_a_very_long_chain_of_scales_can_be_planned(first):
    feeds = {
        "x": normal(1, 2, 3, 3),
        "w": normal(2, 2, 1, 1),
        "one": np.ones(2, "f4"),
        "zero": np.zeros(2, "f4"),
    }
    both = [workspace_on(engine, **feeds) for engine in ("NUMBA", "REFERENCE")]
    for workspace in both:
        workspace.run_net_once(net(first, *[op("SpatialBN", "y one zero zero one", "y", is_test=1)] * 600))
    assert_close(*(workspace.fetch_blob("y") for workspace in both), 1e-4)


def test_given_shapes_that_cannot_work_are_refused():
    with pytest.raises(RuntimeError, match="x has 3 channels"):
        optimize(net(op("Conv", "x w", "y")), inputs={"x": (1, 3, 4, 4), "w": (2, 2, 1, 1)})


@pytest.mark.parametrize(
    ("replace", "expected"),
    [
        (lambda old: old.replace(alpha=0.25), op("LeakyRelu", "x", "y", alpha=0.25)),
        (lambda old: type(old)(), op("LeakyRelu", "x", "y")),
        (lambda old: OPERATORS["Scale"](scale=3.0), op("Scale", "x", "y", scale=3.0)),
    ],
)
def test_an_operator_that_a_pass_replaces_is_written_out(replace, expected):
    def change(graph, node):
        fires = getattr(node.op, "alpha", None) == 0.5
        node.op = replace(node.op) if fires else node.op
        return fires

    given = net(op("LeakyRelu", "x", "y", alpha=0.5))
    given.op[0].name = expected.name = "layer"
    given.op[0].engine = expected.engine = "CUDNN"
    assert list(optimize(given, [rules(change)]).op) == [expected]
