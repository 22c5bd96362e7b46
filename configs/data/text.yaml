name: text
path: ???             # a UTF-8 text file
context: 32           # tokens in a window
tokenizer: null       # a Hugging Face name or folder; null reads bytes
