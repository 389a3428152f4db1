"""IQ1, IQ2 and IQ3: formats that round a few adjacent columns together, to a codeword of a fixed grid."""
