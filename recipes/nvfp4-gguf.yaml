# Three NVFP4 GGUF files of Qwen3.5-9B: without data, calibrated on prose, and calibrated on prose and chats.
# Put prose.txt and chats.jsonl beside this file. The model may also be a BF16 .gguf.
#   quantfleet submit quantize --recipe recipes/nvfp4-gguf.yaml
model: Qwen/Qwen3.5-9B
name: Qwen3.5-9B
# The head is Q6_K, the embeddings F16, and norms, convolutions and SSM scalars F32, without any rule.
tensor_type_file: nvfp4-gguf-types.txt
calibration_tokens: 131072
variants:
  - {type: NVFP4, name: NVFP4-data-free, method: rtn}
  - {type: NVFP4, name: NVFP4-prose, method: imatrix, calibration: prose.txt}
  - type: NVFP4
    name: NVFP4-chat
    method: imatrix
    calibration: {prose.txt: 1, chats.jsonl: 1}
# The three share one projector, made from the model's own tower.
mmproj_type: BF16
