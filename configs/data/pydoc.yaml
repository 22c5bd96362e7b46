name: text
path: null            # the standard library's pydoc_data.topics
context: 32
