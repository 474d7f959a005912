"""From conversations to tokenised and labelled samples."""
