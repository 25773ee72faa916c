"""One created ReduceFrontSum net, run on a batch and then on an empty one."""

import numpy as np

from caffe2.python import core, workspace

for num_reduce_dim in range(5):
    net = core.Net("reduce")
    net.ReduceFrontSum(["X"], ["output"], num_reduce_dim=num_reduce_dim)
    workspace.CreateNet(net)
    for shape in ((2, 4, 3, 5), (0, 4, 3, 5)):
        X = np.random.rand(*shape).astype(np.float32)
        workspace.FeedBlob("X", X)
        workspace.RunNet(net)
        output = workspace.FetchBlob("output")
        np.testing.assert_allclose(output, X.sum(axis=tuple(range(num_reduce_dim))), rtol=1e-5)
        print(f"num_reduce_dim={num_reduce_dim}: {shape} -> {output.shape}")
