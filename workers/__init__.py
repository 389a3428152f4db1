"""How it is built: model sources, architectures, file formats and the body of each stage."""
