# vLLM runs the target, so the trainer holds only its embedding and lm_head. The command prints the
# `vllm serve` line. Add --tensor-parallel-size to it, and give the trainer other GPUs.
# Not run at full size: the tests run it on a shrunken model. `--dry-run --gpus N` prints what it needs.
target: Qwen/Qwen3.5-122B-A10B
head:
  kind: eagle3
  intermediate_size: 12288  # the target has only narrow experts
data:
  mix:
    - {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
    - {path: openai/gsm8k, subset: main}
  max_length: 6144
  max_new_tokens: 2048
  server:
    url: http://localhost:8000/v1
    states: runs/hidden-states
  held_out: 64
train:
  epochs: 2
  batch_tokens: 65536
  evaluations: 20
  save_every: 200
