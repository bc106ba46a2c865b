# The shipped head. It needs no data set: the target writes its own prompts.
target: HuggingFaceTB/SmolLM2-135M-Instruct
quantize: int8
head:
  kind: eagle3
  draft_vocab_size: 16384
  intermediate_size: 1024
  sliding_window: 1024
data:
  tokens: 680000
  max_new_tokens: 160
  held_out: 48
  batch_size: 64
train:
  max_steps: 2700
  evaluations: 6
  batch_tokens: 1024
