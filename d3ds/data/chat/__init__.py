"""From conversations to the text of a chat template, and the part of it that is trained."""
