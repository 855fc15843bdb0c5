"""From text and chats to checked tokens, and from tokens back to text."""
