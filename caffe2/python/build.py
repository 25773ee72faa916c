"""What scripts ask about how Caffe2 was built. recaffe links none of the libraries that they ask about."""

__all__ = ["CAFFE2_NO_OPERATOR_SCHEMA", "build_options"]

CAFFE2_NO_OPERATOR_SCHEMA = False
_LIBRARIES = "ACCELERATE CUDA CUDNN EIGEN_FOR_BLAS GFLAGS GLOG GLOO"
_LIBRARIES += " LITE_PROTO MKL MKLDNN MPI NCCL NNPACK NVTX OPENMP TRT"
build_options = {f"USE_{name}": "" for name in _LIBRARIES.split()}
