# Ten minutes for one kind of head. The other kinds' recipes have the same data and minutes.
target: HuggingFaceTB/SmolLM2-135M-Instruct
head:
  kind: medusa
data:
  max_new_tokens: 160
  held_out: 48
train:
  minutes: 10
  evaluations: 2
