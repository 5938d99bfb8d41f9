"""Between text and tokens: the tokenizer, the detokenizer, chat rendering and reply parsing."""
