# The shipped head for the 1.7B model. It starts from the 135M's head, and needs no data set.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
quantize: int8
seed: 2
head:
  init: smollm2-135m
data:
  writer: HuggingFaceTB/SmolLM2-135M-Instruct
  tokens: 80000
  held_out: 12
  batch_size: 24
  states: cache
train:
  max_steps: 160
  evaluations: 4
  batch_tokens: 1024
  learning_rate: 0.0005
