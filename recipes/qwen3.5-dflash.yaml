# A new DFlash head, for one GPU or several. Answers are long because the target thinks in them.
# Not run at full size: the tests run it on a shrunken model. `--dry-run --gpus N` prints what it needs.
target: Qwen/Qwen3.5-4B
head:
  kind: dflash
data:
  mix:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
    - {path: openai/gsm8k, subset: main}
  max_length: 6144
  max_new_tokens: 2048
  held_out: 64
train:
  epochs: 2
  batch_tokens: 65536
  evaluations: 20
  save_every: 200
