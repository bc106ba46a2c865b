import torch

from drafthead.targets.kernels.attention import without_cudnn


def test_cudnn_is_left_out_on_a_gpu_and_restored():
    flags = torch.backends.cuda
    assert flags.cudnn_sdp_enabled()
    with without_cudnn(torch.device("cuda")):
        assert not flags.cudnn_sdp_enabled()
        assert flags.mem_efficient_sdp_enabled() and flags.math_sdp_enabled()
    assert flags.cudnn_sdp_enabled()
