# `make demo`: a usable head from nothing, in the time of a coffee.
target: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  held_out: 16
train:
  minutes: 8
  evaluations: 3
