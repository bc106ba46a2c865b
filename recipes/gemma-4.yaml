# A new EAGLE-3 head, for one GPU or several.
# Not run at full size: the tests run it on a shrunken model. `--dry-run --gpus N` prints what it needs.
target: google/gemma-4-E4B-it
head:
  kind: eagle3
data:
  mix:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
    - {path: openai/gsm8k, subset: main}
  max_length: 4096
  max_new_tokens: 1024
  held_out: 64
train:
  epochs: 2
  batch_tokens: 65536
  evaluations: 20
  save_every: 200
