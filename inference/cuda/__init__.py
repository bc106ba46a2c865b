"""What only a CUDA device needs: graphs, and the choice of kernels."""
