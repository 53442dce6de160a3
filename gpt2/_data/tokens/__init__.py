"""From files of text or token ids to shuffled rows of tokens, for pretraining."""
