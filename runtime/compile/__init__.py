"""From a graph to steps: choosing kernels, fusing them, and laying out their memory."""
