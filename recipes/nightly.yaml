# quantfleet submit nightly recipes/nightly.yaml
models:
  - HuggingFaceTB/SmolLM2-135M-Instruct
  - model: openai-community/gpt2
    variants: [Q4_K_M, Q6_K, Q8_0, NVFP4]
variants: [Q4_K_M, Q8_0, NVFP4, {type: W4A16, group_size: 64}]
calibration_tokens: 4096
eval_tokens: 2048

# Without these, each model writes its own text. With them, each variant is made once for each set.
# calibration_sets:
#   prose: [prose.txt]
#   chat: [s3://bucket/chats.jsonl.gz]
