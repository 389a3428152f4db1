"""What a model is and what it computes, as transformers says. No family has code of its own here."""
