name: synthetic_tokens
context: 1024
vocabulary: 50304
