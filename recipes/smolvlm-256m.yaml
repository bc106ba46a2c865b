# A head for reading documents. It needs no data set: the target writes texts, which are drawn as pages.
target: HuggingFaceTB/SmolVLM-256M-Instruct
quantize: int8
head:
  init: smollm2-135m
data:
  pages: true
  processor: {do_image_splitting: false}
  tokens: 100000
  max_new_tokens: 160
  held_out: 24
train:
  max_steps: 400
  evaluations: 4
  learning_rate: 0.002
