name: text
path: ???             # a UTF-8 text file
context: 32
