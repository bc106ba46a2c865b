# Two machines of eight GPUs, with the output folder on a file system that both see. Not run: it needs GPUs. On each:
#   accelerate launch --config_file multi-node.yaml --machine_rank 0_OR_1 --main_process_ip FIRST_MACHINE \
#     -m drafthead.training RECIPE
# With shard_target=true, each machine holds one copy of the target.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
use_cpu: false
