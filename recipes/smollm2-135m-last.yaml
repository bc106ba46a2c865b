# The shipped head, which takes three runs.
#   drafthead train smollm2-135m train.wiring=false --out runs/first
#   drafthead train smollm2-135m-more head.init=runs/first --out runs/second
#   drafthead train smollm2-135m-last head.init=runs/second
target: HuggingFaceTB/SmolLM2-135M-Instruct
quantize: int8
seed: 1
data:
  tokens: 400000
  memory_gb: 6
  max_new_tokens: 160
  held_out: 64
  batch_size: 64
train:
  max_steps: 1500
  evaluations: 5
  batch_tokens: 1024
  learning_rate: 0.002
