name: synthetic_tokens
context: 1024         # tokens in a window
vocabulary: 50304     # how many different tokens there are
