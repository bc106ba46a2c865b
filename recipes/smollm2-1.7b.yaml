# The shipped head for the 1.7B model. It starts from the 135M's head, and needs no data set.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
quantize: int4
seed: 2
head:
  init: smollm2-135m
data:
  tokens: 35000
  max_new_tokens: 128
  held_out: 16
  batch_size: 24
  states: cache
train:
  max_steps: 150
  evaluations: 3
  batch_tokens: 1024
