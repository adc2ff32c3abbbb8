# @package _global_
# recipe=llm, with GPT-J 6B as its default model.
defaults:
  - llm
  - _self_

recipe:
  name: gptj
  model: EleutherAI/gpt-j-6b
