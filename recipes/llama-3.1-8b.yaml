# For one GPU of 24 GB or more, or for several with accelerate/ddp.yaml.
# Not run at full size: the tests run it on a shrunken Llama. `--dry-run --gpus 8` prints what it needs.
target: meta-llama/Llama-3.1-8B-Instruct
head:
  kind: eagle3
  draft_vocab_size: 32000
data:
  mix:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
    - {path: openai/gsm8k, subset: main}
  max_length: 4096
  max_new_tokens: 1024
  batch_size: 32
  held_out: 64
  states: online
train:
  epochs: 2
  batch_tokens: 65536
  depth: 6
  evaluations: 20
  save_every: 200
