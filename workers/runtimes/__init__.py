"""Tries a release in the programs that will run it: vLLM and llama.cpp."""
