# Two processes on a CPU. Accelerate starts several only through its multi-GPU launcher, hence the variable:
#   ACCELERATE_USE_CPU=true accelerate launch --config_file two-cpu.yaml -m drafthead.training RECIPE --cpu
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
mixed_precision: "no"
use_cpu: false
