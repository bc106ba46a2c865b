# `make demo`: a usable head from nothing, in nine minutes.
target: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  held_out: 16
train:
  minutes: 9
  evaluations: 3
