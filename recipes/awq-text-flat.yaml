# A text-only AWQ release for vLLM, under flat names. Linear attention and the head stay in 16 bits.
#   quantfleet submit quantize --recipe recipes/awq-text-flat.yaml
model: Qwen/Qwen3.5-4B
name: Qwen3.5-4B-AWQ-text-flat
variants: [W4A16_ASYM]
method: awq+gptq
group_size: 128
text_only: true
# Without `calibration`, the model writes its own text. Instruction data in Alpaca form works as it is:
# calibration: hf://datasets/OWNER/NAME/data/train.parquet
vllm:
  serve_flags: [--reasoning-parser, qwen3]
