# One of the recipes that docs/benchmarks.md compares: the same data and minutes, and another kind of head.
target: HuggingFaceTB/SmolLM2-135M-Instruct
head:
  kind: eagle3
data:
  max_new_tokens: 160
  held_out: 48
train:
  minutes: 10
  evaluations: 2
