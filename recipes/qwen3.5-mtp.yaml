# Fine-tunes the MTP module that comes with the model, to draft several tokens in a row.
# Not run at full size: the tests run it on a shrunken model. `--dry-run --gpus N` prints what it needs.
target: Qwen/Qwen3.5-4B
head:
  init: target-mtp
data:
  mix:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
    - {path: openai/gsm8k, subset: main}
  max_length: 6144
  max_new_tokens: 2048
  held_out: 64
train:
  max_steps: 2000
  batch_tokens: 16384
  depth: 4
  optimizer: adamw
  learning_rate: 5.0e-5
  evaluations: 20
  save_every: 200
