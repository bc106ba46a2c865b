# The second stage of the shipped head. smollm2-135m-last.yaml has the commands.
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
