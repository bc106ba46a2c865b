# One machine whose GPUs each hold the whole target. Not run: it needs GPUs.
#   accelerate launch --config_file ddp.yaml -m drafthead.training RECIPE
# Precision and accumulation are keys of the recipe.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
use_cpu: false
