# @package _global_
# Serves the language model that recipe.model names. Its other keys are those of gptj.
defaults:
  - gptj
  - _self_

recipe:
  name: llm
  model: ???  # a folder or a hub name, such as HuggingFaceTB/SmolLM2-135M-Instruct
