name: text
path: null            # the standard library's pydoc_data.topics
context: 32           # tokens in a window
tokenizer: null       # a Hugging Face name or folder; null reads bytes
