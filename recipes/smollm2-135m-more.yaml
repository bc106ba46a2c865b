# The shipped head: the one from the recipe smollm2-135m, trained on with twice the data.
#   drafthead train smollm2-135m --out runs/first
#   drafthead train smollm2-135m-more head.init=runs/first
target: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  tokens: 425000
  max_new_tokens: 160
  held_out: 48
  batch_size: 40
train:
  max_steps: 1300
  evaluations: 6
  batch_tokens: 1024
