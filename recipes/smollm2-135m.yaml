# The first stage of the shipped head. It needs no data set: the target writes its own prompts.
target: HuggingFaceTB/SmolLM2-135M-Instruct
head:
  kind: eagle3
  draft_vocab_size: 8192
data:
  tokens: 210000
  max_new_tokens: 160
  held_out: 48
  batch_size: 40
train:
  max_steps: 640
  evaluations: 4
  batch_tokens: 1024
