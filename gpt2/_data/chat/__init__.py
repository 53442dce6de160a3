"""From files of questions and chats to packed rows of tokens, for fine-tuning."""
