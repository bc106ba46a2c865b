# For eight 80 GB GPUs, with accelerate/ddp.yaml. Answers are long because the target thinks in them.
# Not run at full size: the tests run it on a shrunken Qwen3. `--dry-run --gpus 8` prints what it needs.
target: Qwen/Qwen3-8B
head:
  kind: eagle3
  draft_vocab_size: 32000
data:
  mix:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
    - {path: openai/gsm8k, subset: main}
  max_length: 6144
  max_new_tokens: 2048
  batch_size: 16
  held_out: 64
  states: online
train:
  epochs: 2
  batch_tokens: 65536
  depth: 6
  evaluations: 20
  save_every: 200
