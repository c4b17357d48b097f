"""The last stage's part: from hidden states to tokens and logprobs."""
