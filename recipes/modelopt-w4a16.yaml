# Weight-only NVFP4 in ModelOpt's form, without data. Towers, projectors, MTP, linear attention, the embeddings
# and the head are copied unchanged. It goes by tensor names, so the architecture may be one of your own.
#   quantfleet submit quantize --recipe recipes/modelopt-w4a16.yaml --model ./my-omni-model
model: Qwen/Qwen3.5-27B
variants: [W4A16_NVFP4]
method: rtn
# For an architecture that needs a vLLM plugin, attach its wheel and name it under `vllm`:
# attach: [my_plugin-0.1.0-py3-none-any.whl]
vllm:
  # plugins: [my_plugin]
  serve_flags: [--max-model-len, 8192, --enforce-eager]
  canaries:
    - messages: [{role: user, content: "Translate to French: good morning"}]
      expect: bonjour
      chat_template_kwargs: {enable_thinking: false}
