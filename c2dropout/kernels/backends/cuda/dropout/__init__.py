"""The kernels of plain, strided, fused and sharded dropout, each beside the Python that fills in its job."""
