# One machine whose GPUs share the frozen target; the head trains under DDP. Run on two CPU processes, not on GPUs.
#   accelerate launch --config_file fsdp.yaml -m drafthead.training RECIPE
# The target is always sharded layer by layer, so fsdp_config has nothing more to say.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
num_machines: 1
num_processes: 8
mixed_precision: "no"
use_cpu: false
